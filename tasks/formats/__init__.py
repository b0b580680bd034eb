"""Reads the files and specs that describe a task."""
