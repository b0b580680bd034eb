"""Megakernels: a run of nests as one persistent Triton kernel, with counters in place of kernel boundaries."""

from hotloop.tools.megakernel.module import generate

__all__ = ["generate"]
