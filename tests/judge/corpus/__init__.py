"""Kernels that the judge must reject, and unusual ones that it must accept."""
