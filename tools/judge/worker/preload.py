"""Slow imports and hashes, done once in the process that workers fork from. Nothing here may touch a device."""

import contextlib

import torch._inductor.compile_fx  # noqa: F401

with contextlib.suppress(ImportError):
    from triton.runtime.cache import triton_key

    triton_key()  # reads all of Triton, and every first launch asks for it
