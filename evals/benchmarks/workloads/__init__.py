"""Races the search's kernels beside the best free choice: eager, torch.compile, and libraries."""
