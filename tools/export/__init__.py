"""Turns a generated kernel into files that stand without hotloop."""

from hotloop.tools.export.buckets import combine
from hotloop.tools.export.kernel import kernel_source
from hotloop.tools.export.solution import solution_file

__all__ = ["combine", "kernel_source", "solution_file"]
