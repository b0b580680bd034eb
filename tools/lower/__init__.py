"""From a PyTorch module to a program: torch.export, then one rule for each ATen op."""
