"""Mechanism: the compiler, the judge and the exporter."""
