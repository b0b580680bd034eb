"""Turns a live module or function into a task."""
