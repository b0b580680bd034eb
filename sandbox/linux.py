"""The system calls that Python's os module lacks."""

import ctypes
import errno
import os
import platform
import signal
import struct
from functools import cache

from hotloop.sandbox.runner import SandboxError

_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_SET_SECCOMP, _PR_CAPBSET_DROP = 1, 4, 22, 24
_PR_SET_CHILD_SUBREAPER, _PR_SET_NO_NEW_PRIVS = 36, 38
_CLONE_NEWUSER = 0x10000000

_AUDIT_ARCH = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
_NUMBERS = {  # on x86_64, on aarch64
    "clone": (56, 220),
    "clone3": (435, 435),
    # A new user namespace could mount a tmpfs without a cap.
    "unshare": (272, 97),
    # System V objects hold memory that belongs to no process.
    "shmget": (29, 194),
    "msgget": (68, 186),
    # The kernel's keyrings are not namespaced.
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    # No kernel needs these, and many exploits do.
    "bpf": (321, 280),
    "io_uring_setup": (425, 425),
    "userfaultfd": (323, 282),
}


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _call(name: str, *arguments: object) -> None:
    if getattr(_libc(), name)(*arguments) != 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def _prctl(option: int, first: int, second: int = 0) -> None:
    _call("prctl", option, *(ctypes.c_ulong(value) for value in (first, second, 0, 0)))


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def refuse_debuggers() -> None:
    _prctl(_PR_SET_DUMPABLE, 0)


def join_namespace(fd: int) -> None:
    _call("setns", fd, 0)


def close_all_but(kept: set[int]) -> None:
    """Their numbers stay taken, because Python objects from before the fork may still close them."""
    for fd in {int(name) for name in os.listdir("/proc/self/fd")} - kept:
        os.dup2(0, fd, inheritable=False)


def drop_privileges(user: int | None) -> None:
    """Lose every capability for good, and become `user` if one is given."""
    for capability in range(64):
        try:
            _prctl(_PR_CAPBSET_DROP, capability)
        except OSError as error:
            if error.errno != errno.EINVAL:  # past the last one that this kernel has
                raise
    if user is not None:
        os.setresgid(user, user, user)
        os.setresuid(user, user, user)
    _call("capset", ctypes.create_string_buffer(struct.pack("Ii", 0x20080522, 0)), bytes(24))
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)
    _prctl(_PR_SET_DUMPABLE, 1)  # else /proc/self belongs to root, and CUDA names its threads there


def system_call_filter() -> bytes:
    """A seccomp program, in classic BPF, that refuses the calls above and allows the rest."""
    machine = platform.machine()
    if machine not in _AUDIT_ARCH:
        raise SandboxError(f"the bubblewrap runner knows x86_64 and aarch64, not {machine}")
    numbers = {name: pair[machine == "aarch64"] for name, pair in _NUMBERS.items()}
    load, if_equal, if_at_least, if_bits, answer = 0x20, 0x15, 0x35, 0x45, 0x06
    allow, refuse = (answer, 0, 0, 0x7FFF0000), (answer, 0, 0, 0x50000 | errno.EPERM)
    absent = (answer, 0, 0, 0x50000 | errno.ENOSYS)
    clone, clone3 = numbers.pop("clone"), numbers.pop("clone3")

    program = [(load, 0, 0, 4), (if_equal, 1, 0, _AUDIT_ARCH[machine]), absent]
    program += [(load, 0, 0, 0), (if_at_least, 0, 1, 0x40000000), absent]  # the x32 numbering
    program += [(if_equal, 0, 1, clone3), absent]  # its flags cannot be read here; libc falls back to clone
    for number in numbers.values():
        program += [(if_equal, 0, 1, number), refuse]
    program += [(if_equal, 0, 3, clone), (load, 0, 0, 16), (if_bits, 0, 1, _CLONE_NEWUSER), refuse, allow]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)


def install_filter(program: bytes) -> None:
    code = ctypes.create_string_buffer(program)
    header = ctypes.create_string_buffer(struct.pack("HP", len(program) // 8, ctypes.addressof(code)))
    _prctl(_PR_SET_SECCOMP, 2, ctypes.addressof(header))
