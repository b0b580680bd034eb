"""hotloop turns a PyTorch op into a faster, verified kernel."""
