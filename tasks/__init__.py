"""The Task type, readers for task formats, and our own suite."""
