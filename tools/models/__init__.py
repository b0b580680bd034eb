"""Runs a live model with kernels in place of its regions, and checks what that gives."""
