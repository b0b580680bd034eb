"""The Docker runner: one container for each worker."""

import importlib.metadata
import os
import shutil
import socket
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from hotloop.sandbox import environment, mounts, wire
from hotloop.sandbox.runner import MIB, Ending, SandboxError, WorkerSpec, ending_of

OWNER_LABEL = "hotloop.owner"
_SHARED = "/opt/hotloop"
_HOST_PATHS = ("PATH", "HOME", "CC", "CXX", "VISIBLE_DEVICES")  # variables that end like this mean nothing inside


class DockerRunner:
    name = "docker"
    confined = True

    def __init__(self, image: str | None = None) -> None:
        # Not from_env: it follows the CLI's current context, which may be another machine.
        self._address = os.environ.get("DOCKER_HOST") or "unix:///var/run/docker.sock"
        if not self._address.startswith("unix://"):
            raise SandboxError(f"DOCKER_HOST is {self._address}, but workers need a daemon on this machine (unix://)")
        torch_version = importlib.metadata.version("torch").partition("+")[0]
        self.image = image or os.environ.get("HOTLOOP_IMAGE") or f"hotloop-sandbox:torch-{torch_version}"
        try:
            import docker
        except ImportError:
            raise SandboxError("the Python package docker is not installed") from None
        try:
            self._client = docker.DockerClient(base_url=self._address, version="auto", timeout=30)
            self._client.images.get(self.image)
            self._remove_leftovers()
        except docker.errors.ImageNotFound:
            build = f"docker build --build-arg TORCH={torch_version} -t {self.image} {Path(__file__).parent}"
            raise SandboxError(f"there is no image {self.image}, and none is ever pulled; run `{build}`") from None
        except _engine_errors() as error:
            raise SandboxError(f"no Docker daemon answers at {self._address}: {error}") from None

    def describe(self) -> str:
        return f"Docker ({self.image} at {self._address})"

    def create(self, spec: WorkerSpec) -> "Container":
        return Container(self._client, self.image, spec)

    def start(self, spec: WorkerSpec) -> "Container":
        container = self.create(spec)
        container.start()
        return container

    def _remove_leftovers(self) -> None:
        """A container stops when its owner is killed, but nobody is left to remove it."""
        for found in self._client.api.containers(all=True, filters={"label": OWNER_LABEL}):
            host, _, pid = found["Labels"][OWNER_LABEL].rpartition(":")
            if host == socket.gethostname() and not os.path.exists(f"/proc/{pid}"):
                with suppress(*_engine_errors()):
                    self._client.api.remove_container(found["Id"], force=True)


class Container:
    def __init__(self, client: Any, image: str, spec: WorkerSpec) -> None:
        self._spec = spec
        self._ending: Ending | None = None
        self._stopping = threading.Lock()
        with ExitStack() as cleanup:
            shared = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="hotloop-")), "shared")
            _copy_code(shared, spec.entry)
            self._listener = cleanup.enter_context(socket.socket(socket.AF_UNIX))
            self._listener.bind(str(shared / "socket"))
            self._listener.listen(1)
            (shared / "socket").chmod(0o666)  # only we can reach it from outside, as the folder above is private
            try:
                self.handle = client.containers.create(image, **_settings(spec, shared))
            except _engine_errors() as error:
                raise SandboxError(f"Docker could not create a container: {error}") from None
            cleanup.callback(self._remove)
            self._cleanup = cleanup.pop_all()

    def start(self) -> None:
        try:
            self.handle.start()
        except _engine_errors() as error:
            self.stop()
            raise SandboxError(f"Docker could not start a container: {error}") from None

    def connect(self, timeout_s: float) -> tuple[socket.socket, int]:
        lifeline = self._cleanup.enter_context(self._accept(time.monotonic() + timeout_s))
        self._listener.close()
        channel, theirs = socket.socketpair()
        output, their_output = os.pipe()
        self._cleanup.enter_context(channel)
        self._cleanup.callback(os.close, output)
        device = self._spec.device.partition(":")[0]  # it sees one GPU
        order = {"entry": self._spec.entry, "device": device, "preload": self._spec.preload}
        with theirs, open(their_output, "wb"):
            wire.send(lifeline, order, [theirs.fileno(), their_output])
        return channel, output

    def stop(self, grace_s: float = 0.0) -> Ending:
        with self._stopping:
            if self._ending is None:
                with self._cleanup:  # the state is read before the container is removed
                    self._ending = self._await_end(time.monotonic() + grace_s)
            return self._ending

    def _accept(self, deadline: float) -> socket.socket:
        self._listener.settimeout(0.2)
        while time.monotonic() < deadline:
            with suppress(TimeoutError):
                return self._listener.accept()[0]
            if not self._state().get("Running"):
                break
        log = b""
        with suppress(*_engine_errors()):
            log = self.handle.logs(tail=20)
        raise SandboxError(f"the container's worker did not start\n{log.decode(errors='replace')}".rstrip())

    def _await_end(self, deadline: float) -> Ending:
        # Our own deadline: the timeout of Docker's `wait` belongs to the HTTP request, and stops nothing.
        while (state := self._state()).get("Running") and time.monotonic() < deadline:
            time.sleep(0.05)
        if state.get("OOMKilled"):
            return Ending("memory", f"the worker used more than {self._spec.limits.memory_bytes // MIB} MiB of memory")
        if state.get("Running", True):
            return Ending("killed", "the worker was stopped")
        status = state["ExitCode"]
        return ending_of(128 - status if 128 < status <= 192 else status)

    def _state(self) -> dict[str, Any]:
        try:
            self.handle.reload()
        except _engine_errors():
            return {}
        return self.handle.attrs["State"]

    def _remove(self) -> None:
        with suppress(*_engine_errors()):  # the dropped lifeline stops it, and a later run removes it
            self.handle.remove(force=True)


def _engine_errors() -> tuple[type[Exception], ...]:
    from docker.errors import DockerException

    return DockerException, OSError  # the errors of requests are OSErrors


def _settings(spec: WorkerSpec, shared: Path) -> dict[str, Any]:
    from docker.types import DeviceRequest, LogConfig, Mount, Ulimit

    variables = {name: value for name, value in environment.inherited().items() if not name.endswith(_HOST_PATHS)}
    gpu = [DeviceRequest(device_ids=[_gpu_id(spec.device)], capabilities=[["gpu"]])] if spec.device != "cpu" else []
    return {
        "entrypoint": ["python3", "-u", "-P", "-X", "utf8", "-m", "hotloop.sandbox.serve", f"{_SHARED}/socket"],
        "command": [],
        "environment": variables | environment.private("/tmp") | {"PYTHONPATH": _SHARED},
        "working_dir": "/tmp",
        "user": "65534:65534",
        "network_mode": "none",
        "read_only": True,
        "cap_drop": ["ALL"],
        "security_opt": ["no-new-privileges"],
        "mem_limit": spec.limits.memory_bytes,
        "memswap_limit": spec.limits.memory_bytes,
        "pids_limit": spec.limits.processes,
        "shm_size": spec.limits.disk_bytes,
        "tmpfs": {"/tmp": f"rw,exec,nosuid,nodev,mode=1777,size={spec.limits.disk_bytes}"},  # the default is noexec
        "ulimits": [Ulimit(name="core", soft=0, hard=0)],
        "mounts": [Mount(_SHARED, str(shared), type="bind", read_only=True)],
        "device_requests": gpu,
        "log_config": LogConfig(type="json-file", config={"max-size": "1m"}),
        "labels": {OWNER_LABEL: f"{socket.gethostname()}:{os.getpid()}"},
    }


def _gpu_id(device: str) -> str:
    index = int(device.partition(":")[2] or 0)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return str(index)
    names = [name.strip() for name in visible.split(",") if name.strip()]
    if index >= len(names):
        raise SandboxError(f"CUDA_VISIBLE_DEVICES={visible} has no device {index}")
    return names[index]


def _copy_code(shared: Path, entry: str) -> None:
    """hotloop as one package, however it is installed, and the entry point's own file."""
    for name, folder in mounts.package_folders().items():
        ignore = shutil.ignore_patterns("__pycache__", ".*")
        shutil.copytree(folder, shared.joinpath(*name.split(".")), ignore=ignore, dirs_exist_ok=True)
    location = mounts.entry_location(entry)
    if location and not entry.startswith("hotloop."):
        (shutil.copytree if location.is_dir() else shutil.copy)(location, shared / location.name)
    for path in [shared, *shared.rglob("*")]:
        path.chmod(0o755 if path.is_dir() else 0o644)
