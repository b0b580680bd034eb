"""Tests the compiler against eager PyTorch, on drawn programs and on torch's own samples of each op."""
