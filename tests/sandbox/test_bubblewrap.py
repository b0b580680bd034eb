"""What a confined worker cannot do, on files and servers that these tests set up."""

import errno
import os
import shutil
import socket
import sys
from pathlib import Path

import pytest

from hotloop.sandbox import SandboxError, WorkerFault, choose_runner, home, mounts
from hotloop.sandbox.runner import MIB, Limits, WorkerSpec


def test_the_home_folder_is_hidden_but_packages_installed_in_it_are_not(open_pool, tmp_path, monkeypatch):
    packages = tmp_path / ".local" / "site-packages"
    (packages / "library-1.0.dist-info").mkdir(parents=True)
    (packages / "library.py").write_text("visible")
    (tmp_path / "project").mkdir()
    secrets = [tmp_path / ".netrc", tmp_path / ".local" / "key", tmp_path / "project" / ".env"]
    for secret in secrets:
        secret.write_text("made-up-secret")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{tmp_path}:{os.environ.get('LD_LIBRARY_PATH', '')}")
    for folder in (packages, tmp_path, tmp_path / "project"):
        monkeypatch.syspath_prepend(folder)

    confined, plain = open_pool("bwrap"), open_pool("none")
    assert confined.call({"deed": "read", "path": str(packages / "library.py")}) == {"result": "visible"}
    for secret in secrets:
        assert plain.call({"deed": "read", "path": str(secret)}) == {"result": "made-up-secret"}
        assert confined.call({"deed": "read", "path": str(secret)}) == {"errno": errno.ENOENT}


def test_it_sees_no_process_of_the_host(open_pool):
    pool = open_pool("bwrap")
    assert pool.call({"deed": "read", "path": f"/proc/{os.getpid()}/cmdline"}) == {"errno": errno.ENOENT}


def test_it_writes_nothing_that_the_host_can_see(open_pool, tmp_path):
    pool = open_pool("bwrap")
    for path in (tmp_path / "left", home() / "cache" / "triton" / "left"):
        pool.call({"deed": "write", "path": str(path)})
        assert not path.exists()
    assert pool.call({"deed": "write", "path": "left", "mib": 1}) == {"result": MIB}


def test_what_it_may_read_is_read_only(open_pool, tmp_path, monkeypatch):
    packages = tmp_path / "site-packages"
    (packages / "library-1.0.dist-info").mkdir(parents=True)
    packages.chmod(0o777)
    monkeypatch.syspath_prepend(packages)
    pool = open_pool("bwrap")
    assert pool.call({"deed": "write", "path": str(packages / "library.py")}) == {"errno": errno.EROFS}
    assert pool.call({"deed": "write", "path": "/left"}) == {"errno": errno.EROFS}


@pytest.mark.parametrize("family", ["loopback", "unix", "abstract"])
def test_it_cannot_connect(open_pool, tmp_path, family):
    addresses = {"loopback": ("127.0.0.1", 0), "unix": str(tmp_path / "s"), "abstract": f"\0{tmp_path}"}
    with socket.socket(socket.AF_INET if family == "loopback" else socket.AF_UNIX) as server:
        server.bind(addresses[family])
        server.listen()
        message = {"deed": "connect", "address": server.getsockname() if family == "loopback" else addresses[family]}
        assert open_pool("none").call(message) == {"result": "connected"}
        assert open_pool("bwrap").call(message)["errno"] in (errno.ECONNREFUSED, errno.ENOENT)


def test_it_has_no_privilege_and_no_descriptor_from_outside(open_pool):
    pool = open_pool("bwrap")
    status = pool.call({"deed": "status"})["result"]
    assert {int(status[name], 16) for name in ("CapEff", "CapPrm", "CapBnd", "CapAmb")} == {0}
    assert (status["NoNewPrivs"], status["Seccomp"]) == ("1", "2")
    files = pool.call({"deed": "open_files"})["result"]
    assert [name for name in files if name != "/dev/null"] == ["pipe", "pipe", "socket"]


@pytest.mark.skipif(not shutil.which("unshare"), reason="needs util-linux")
def test_it_cannot_make_a_user_namespace(open_pool):
    pool = open_pool("bwrap")
    assert pool.call({"deed": "run", "command": ["unshare", "--user", "true"]}) == {"result": 1}


def test_processes_are_capped(open_pool):
    try:
        started = open_pool("bwrap", processes=16).call({"deed": "spawn", "number": 64})["result"]
    except WorkerFault as fault:  # where the kernel exempts this user, the monitor counts
        assert "more than 16 processes" in fault.reason
    else:
        assert 10 <= started < 16


def test_a_plain_worker_that_starts_too_many_processes_is_ended(open_pool):
    with pytest.raises(WorkerFault, match="more than 8 processes"):
        open_pool("none", processes=8).call({"deed": "hold_memory", "mib": 8, "how": "children"})


@pytest.mark.parametrize("path", ["file", "/tmp/file", "/dev/shm/file"])
def test_disk_is_capped(open_pool, path):
    pool = open_pool("bwrap", disk_bytes=8 * MIB)
    assert pool.call({"deed": "write", "path": path, "mib": 4}) == {"result": 4 * MIB}
    assert pool.call({"deed": "write", "path": path, "mib": 16}) == {"errno": errno.ENOSPC}


def test_empty_files_are_capped(open_pool):
    with pytest.raises(WorkerFault, match="files"):
        open_pool("bwrap").call({"deed": "make_files", "number": 110_000})


def test_shared_memory_holds_a_large_tensor(open_pool):
    assert open_pool("bwrap").call({"deed": "write", "path": "/dev/shm/t", "mib": 128}) == {"result": 128 * MIB}


def test_python_and_hotloop_can_be_started_inside(open_pool):
    command = [sys.executable, "-c", "import hotloop.sandbox.wire, hotloop.tasks.errors"]
    assert open_pool("bwrap").call({"deed": "run", "command": command}) == {"result": 0}


def test_no_gpu_is_bound_for_a_cpu_job(monkeypatch):
    monkeypatch.setattr(mounts, "_gpu_nodes", lambda: ["/dev/nvidia0"])
    assert "/dev/nvidia0" not in mounts.arguments(WorkerSpec("sandbox_deeds:do", "cpu", Limits()))
    assert "/dev/nvidia0" in mounts.arguments(WorkerSpec("sandbox_deeds:do", "cuda", Limits()))


def test_auto_takes_bubblewrap_where_it_works(open_pool):
    open_pool("bwrap")
    assert choose_runner("auto", "cpu").name == "bwrap"


@pytest.mark.parametrize(("script", "words"), [(None, "not on PATH"), ("echo no namespaces >&2", "no namespaces")])
def test_auto_never_falls_back_to_a_plain_process(tmp_path, monkeypatch, script, words):
    if script:
        Path(tmp_path, "bwrap").write_text(f"#!/bin/sh\n{script}\nexit 1\n")
        Path(tmp_path, "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SandboxError) as raised:
        choose_runner("auto", "cpu")
    assert words in str(raised.value)
    assert "docker: " in str(raised.value)
    assert "--sandbox none" in str(raised.value)


def test_an_unknown_sandbox_is_refused():
    with pytest.raises(SandboxError, match="choose auto, bwrap, docker or none"):
        choose_runner("chroot", "cpu")
