"""Searches for faster kernels for the hot spots of a recorded program, and for the graphs of torch.compile."""
