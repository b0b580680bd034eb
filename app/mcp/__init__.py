"""Lends the compiler, the judge and memory to a coding agent."""
