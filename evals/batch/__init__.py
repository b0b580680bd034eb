"""Optimises a suite in lanes of worker processes, and reports on it."""
