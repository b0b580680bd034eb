"""Optimises a suite in lanes of worker processes, and reports on it."""

from hotloop.old_names import forward

__getattr__ = forward(__name__)
