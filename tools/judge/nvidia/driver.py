"""The few CUDA driver calls that torch does not offer: memory shared by file descriptor, and the cache's state."""

import ctypes
import functools
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

import torch

_OUT_OF_MEMORY = 2
_PINNED = _ON_DEVICE = _POSIX_FD = 1
_READ_WRITE = 3
_CLOCK_KHZ = 13
_MEMORY_CLOCK_KHZ = 36
_MEMORY_BUS_BITS = 37


class _Properties(ctypes.Structure):
    """CUmemAllocationProp"""

    _fields_ = (
        ("type", c_int),
        ("handle_types", c_int),
        ("location_type", c_int),
        ("location", c_int),
        ("win32", c_void_p),
        ("flags", c_uint64),
    )


class _Access(ctypes.Structure):
    """CUmemAccessDesc"""

    _fields_ = (("location_type", c_int), ("location", c_int), ("flags", c_int))


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    status = getattr(_library(), name)(*arguments)
    if status == _OUT_OF_MEMORY:
        raise torch.OutOfMemoryError(f"CUDA out of memory in {name}")
    if status:
        raise RuntimeError(f"{name} failed with CUDA error {status}")


def _properties() -> _Properties:
    torch.cuda.synchronize()  # makes torch's context current on this thread
    return _Properties(_PINNED, _POSIX_FD, _ON_DEVICE, torch.cuda.current_device(), None, 0)


def _rounded(size: int) -> c_size_t:
    unit = c_size_t()
    _call("cuMemGetAllocationGranularity", byref(unit), byref(_properties()), 0)
    return c_size_t(-(-size // unit.value) * unit.value)


def allocate(size: int) -> int:
    """Device memory as a file descriptor. It lives until every descriptor is closed and every mapping is gone."""
    handle, fd = c_uint64(), c_int()
    _call("cuMemCreate", byref(handle), _rounded(size), byref(_properties()), c_uint64(0))
    try:
        _call("cuMemExportToShareableHandle", byref(fd), handle, _POSIX_FD, c_uint64(0))
    finally:
        _call("cuMemRelease", handle)
    return fd.value


def map_memory(fd: int, size: int) -> int:
    handle, address, span = c_uint64(), c_uint64(), _rounded(size)
    _call("cuMemImportFromShareableHandle", byref(handle), c_void_p(fd), _POSIX_FD)
    try:
        _call("cuMemAddressReserve", byref(address), span, c_size_t(0), c_uint64(0), c_uint64(0))
        _call("cuMemMap", address, span, c_size_t(0), handle, c_uint64(0))
    finally:
        _call("cuMemRelease", handle)
    access = _Access(_ON_DEVICE, torch.cuda.current_device(), _READ_WRITE)
    _call("cuMemSetAccess", address, span, byref(access), c_size_t(1))
    return address.value


def unmap_memory(address: int, size: int) -> None:
    span = _rounded(size)
    _call("cuMemUnmap", c_uint64(address), span)
    _call("cuMemAddressFree", c_uint64(address), span)


def reset_persisting_l2() -> None:
    """Lines that a kernel pinned in L2 would survive a flush. Cards that cannot pin refuse the call, which is fine."""
    _library().cuCtxResetPersistingL2Cache()


def synchronize() -> None:
    """Waits for every stream. Torch's own call takes tens of microseconds more, which would read as work."""
    _call("cuCtxSynchronize")


def _attribute(which: int) -> int:
    value = c_int()
    _call("cuDeviceGetAttribute", byref(value), which, torch.cuda.current_device())
    return value.value


def peak_bytes_per_s() -> float:
    return 2 * _attribute(_MEMORY_CLOCK_KHZ) * 1e3 * _attribute(_MEMORY_BUS_BITS) / 8


def clock_hz() -> float:
    return _attribute(_CLOCK_KHZ) * 1e3
