"""Composite schedules: plain functions that choose moves from a program's structure and a few knobs."""
