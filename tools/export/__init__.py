"""Turns a generated kernel into files that stand without hotloop."""

from hotloop.tools.export.kernel import kernel_source

__all__ = ["kernel_source"]
