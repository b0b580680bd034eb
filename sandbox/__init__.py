"""Runs an entry point in a confined process."""
