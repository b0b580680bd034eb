"""Whole models from transformers, with random weights, against eager, torch.compile and Liger."""
