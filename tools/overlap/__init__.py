"""Overlap of compute with communication: what applies a strategy, and what judges one on several ranks."""
