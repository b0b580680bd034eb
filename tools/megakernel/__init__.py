"""Megakernels: a run of nests as one persistent Triton kernel, with counters in place of kernel boundaries."""

from hotloop.tools.codegen.triton import generate

__all__ = ["generate"]
