"""The CPU back end: C with OpenMP and SIMD, inside a Python module that builds and calls it."""

from hotloop.tools.codegen.c.module import generate, launcher, precompile

__all__ = ["generate", "launcher", "precompile"]
