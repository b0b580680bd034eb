"""A bubblewrap sandbox that a forked process walks into.

Started by bwrap, a worker would import torch anew, which takes seconds. So bwrap builds the namespaces around an idle
`cat`, and a fork of the zygote joins them and gives up its privileges, as bwrap's own child does.
"""

import fcntl
import json
import os
import resource
import stat
import subprocess
from contextlib import suppress
from pathlib import Path

from hotloop.sandbox import linux, mounts
from hotloop.sandbox.runner import Limits, SandboxError

_NS_GET_USERNS = 0xB701
_CAP_SYS_ADMIN = 21
_FIRST_USER = 2_000_000_000  # far above any account, so that the process limit counts this worker alone


class Jail:
    """Made by the monitor, whose later children are born in the sandbox's process namespace."""

    PROCESSES = 3  # bwrap, its init and cat

    def __init__(self, command: list[str]) -> None:
        # The kernel exempts root from the process limit, also in a user namespace. So root lends the worker another id.
        self._user = _unprivileged_user() if _is_real_root() else None
        self._filter = linux.system_call_filter()
        init = self._launch([*command, *([] if self._user else ["--unshare-user"])])
        self._root = f"/proc/{init}/root"
        self._namespaces = {
            name: os.open(f"/proc/{init}/ns/{name}", os.O_RDONLY) for name in ("pid", "net", "ipc", "uts", "mnt")
        }
        if self._user is None:
            linux.join_namespace(fcntl.ioctl(self._namespaces["mnt"], _NS_GET_USERNS))
        linux.join_namespace(self._namespaces.pop("pid"))

    def _launch(self, command: list[str]) -> int:
        rules = os.memfd_create("seccomp")
        os.pwrite(rules, self._filter, 0)
        info, theirs = os.pipe()
        self._bwrap = subprocess.Popen(
            [*command, "--seccomp", str(rules), "--info-fd", str(theirs), "cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=(rules, theirs),
            env={"PATH": os.defpath},
            bufsize=0,
        )
        os.close(theirs)
        assert self._bwrap.stdin and self._bwrap.stdout
        with suppress(BrokenPipeError):
            self._bwrap.stdin.write(b".")
        if not self._bwrap.stdout.read(1):  # the echo shows that every mount is in place
            raise SandboxError("bwrap could not make a sandbox; are user namespaces allowed on this machine?")
        return json.loads(os.read(info, 4096))["child-pid"]

    def enter(self, limits: Limits) -> None:
        for fd in self._namespaces.values():
            linux.join_namespace(fd)
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        _lower_limit(resource.RLIMIT_NPROC, limits.processes)
        _lower_limit(resource.RLIMIT_NOFILE, 4096)
        if self._user is not None:
            os.setgroups(_device_groups())
        linux.drop_privileges(self._user)
        linux.install_filter(self._filter)

    def files(self) -> int:
        try:
            disks = [os.statvfs(self._root + folder) for folder in mounts.WRITABLE]
        except OSError:
            return 0
        return sum(disk.f_files - disk.f_ffree for disk in disks)


def _lower_limit(kind: int, value: int) -> None:
    hard = resource.getrlimit(kind)[1]
    value = value if hard == resource.RLIM_INFINITY else min(value, hard)
    resource.setrlimit(kind, (value, value))


def _is_real_root() -> bool:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return os.geteuid() == 0 and bool(int(status["CapEff"], 16) >> _CAP_SYS_ADMIN & 1)


def _unprivileged_user() -> int | None:
    """None inside a container that maps too few ids."""
    user = _FIRST_USER + os.getpid()
    ranges = [[int(word) for word in line.split()] for line in Path("/proc/self/uid_map").read_text().splitlines()]
    return user if any(first <= user < first + count for first, _, count in ranges) else None


def _device_groups() -> list[int]:
    """Some machines open their GPUs to one group only."""
    nodes = [path.stat() for path in [*Path("/dev").glob("nvidia*"), *Path("/dev").glob("kfd")]]
    return sorted({node.st_gid for node in nodes if stat.S_ISCHR(node.st_mode) and not node.st_mode & stat.S_IWOTH})
