"""Cuts the graphs of torch.compile into regions, each of which is a task."""
