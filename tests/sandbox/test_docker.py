"""No test here starts a container. A private podman creates them, and a mock engine plays the rest."""

import io
import os
import shutil
import signal
import socket
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from hotloop.sandbox import Limits, Pool, SandboxError, WorkerFault, choose_runner
from hotloop.sandbox.container import OWNER_LABEL, DockerRunner
from hotloop.sandbox.runner import MIB, WorkerSpec

docker = pytest.importorskip("docker")
IMAGE = "localhost/hotloop-test:empty"
SPEC = WorkerSpec("sandbox_deeds:do", "cpu", Limits(memory_bytes=512 * MIB, processes=64, disk_bytes=256 * MIB))


@pytest.fixture(scope="module")
def podman_address():
    if not shutil.which("podman"):
        pytest.skip("needs podman")
    with tempfile.TemporaryDirectory() as folder:
        address = f"unix://{folder}/api.sock"
        storage = [f"--root={folder}/root", f"--runroot={folder}/run", f"--tmpdir={folder}/tmp", "--storage-driver=vfs"]
        options = ["--cgroup-manager=cgroupfs", "--events-backend=none", f"--network-config-dir={folder}/net"]
        command = ["podman", *storage, *options, "system", "service", "--time=120", address]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as service:
            try:
                while not os.path.exists(f"{folder}/api.sock"):
                    if service.poll() is not None:
                        pytest.skip("podman cannot serve its API here")
                    time.sleep(0.05)
                archive = io.BytesIO()
                with tarfile.open(fileobj=archive, mode="w") as files:
                    files.addfile(tarfile.TarInfo("empty"))
                client = docker.DockerClient(base_url=address)
                client.api.import_image_from_data(archive.getvalue(), repository=IMAGE)
                yield address
                client.close()
            finally:
                service.terminate()


@pytest.fixture
def podman(podman_address, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", podman_address)
    return docker.DockerClient(base_url=podman_address)


def test_a_real_engine_records_every_restriction(podman, monkeypatch):
    monkeypatch.setenv("MADE_UP_API_KEY", "made-up-secret")
    container = DockerRunner(IMAGE).create(SPEC)
    found = podman.api.inspect_container(container.handle.id)
    (shared,) = [mount for mount in found["Mounts"] if mount["Type"] == "bind"]
    assert Path(shared["Source"], "hotloop", "sandbox", "serve.py").exists()
    container.stop()

    host = found["HostConfig"]
    assert (host["NetworkMode"], host["ReadonlyRootfs"], host["AutoRemove"]) == ("none", True, False)
    assert (host["Memory"], host["MemorySwap"], host["PidsLimit"]) == (512 * MIB, 512 * MIB, 64)
    assert host["ShmSize"] == 256 * MIB
    assert "no-new-privileges" in host["SecurityOpt"]
    assert {"DAC_OVERRIDE", "CAP_DAC_OVERRIDE"} & set(host["CapDrop"])
    assert not host["CapAdd"]
    assert f"size={256 * MIB}" in host["Tmpfs"]["/tmp"]
    assert "noexec" not in host["Tmpfs"]["/tmp"]
    assert found["Config"]["User"] == "65534:65534"
    assert "made-up-secret" not in str(found)
    assert not shared["RW"]
    assert not podman.api.containers(all=True)
    assert not Path(shared["Source"]).exists()


def test_a_missing_image_is_not_pulled(podman):
    with pytest.raises(SandboxError, match=r"no image localhost/mistyped.*docker build"):
        DockerRunner("localhost/mistyped")
    assert len(podman.api.images()) == 1


def test_only_containers_whose_owner_died_are_swept(podman):
    ours = DockerRunner(IMAGE).create(SPEC)
    podman.containers.create(IMAGE, ["none"], network_mode="none", labels={OWNER_LABEL: f"{socket.gethostname()}:0"})
    DockerRunner(IMAGE)
    assert [found["Id"] for found in podman.api.containers(all=True)] == [ours.handle.id]
    ours.stop()


class MockContainer:
    """Runs the container's first process as an ordinary one, from the folder that would be mounted."""

    def __init__(self, engine, settings):
        self.engine, self.settings, self.removed = engine, settings, False

    def start(self):
        shared = self.settings["mounts"][0]["Source"]
        command = [sys.executable, *self.settings["entrypoint"][1:-1], f"{shared}/socket"]
        self.process = subprocess.Popen(
            self.engine.command or command,
            env={"PYTHONPATH": f"{shared}:{self.engine.folder}", "PATH": os.defpath},
            cwd=self.engine.folder,
            start_new_session=True,
        )

    def reload(self):
        assert not self.removed
        status = self.process.poll()
        self.attrs = {"State": {"Running": status is None, "ExitCode": status, "OOMKilled": self.engine.out_of_memory}}

    def logs(self, tail):
        return b"python3: not found"

    def remove(self, force):
        self.removed = force
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


@pytest.fixture
def engine(monkeypatch, tmp_path):
    engine = SimpleNamespace(made=[], folder=tmp_path, command=None, out_of_memory=False)

    def create(image, **settings):
        engine.made.append(MockContainer(engine, settings))
        return engine.made[-1]

    client = SimpleNamespace(
        images=SimpleNamespace(get=lambda image: None),
        containers=SimpleNamespace(create=create),
        api=SimpleNamespace(containers=lambda **filters: []),
    )
    monkeypatch.setattr(docker, "DockerClient", lambda **options: client)
    yield engine
    assert all(container.removed for container in engine.made)


def test_the_known_good_kernel_and_shared_memory_cross_the_mounted_socket(engine):
    runner = choose_runner("docker", "cpu")
    assert os.environ["DOCKER_HOST"] in runner.describe()
    with Pool(runner, "sandbox_deeds:do", warm=0) as pool, open(os.memfd_create("m"), "r+b", buffering=0) as shared:
        shared.write(b"\x15")
        pool.call({"deed": "double_in_place"}, [shared.fileno()])
        assert os.pread(shared.fileno(), 1, 0) == b"\x2a"


@pytest.mark.parametrize(
    ("deed", "out_of_memory", "fault", "words"),
    [
        ("hang", False, "timeout", "no answer"),
        ("be_killed", True, "memory", "MiB of memory"),
        ("be_killed", False, "killed", "cause unknown"),
        ("leave", False, "crash", "status 3"),
    ],
)
def test_endings_are_told_apart(engine, deed, out_of_memory, fault, words):
    engine.out_of_memory = out_of_memory
    with Pool(DockerRunner(), "sandbox_deeds:do", warm=0) as pool, pytest.raises(WorkerFault, match=words) as raised:
        pool.call({"deed": deed}, timeout_s=0.3 if deed == "hang" else 30)
    assert raised.value.kind == fault


def test_a_container_that_exits_at_once_shows_its_log(engine):
    engine.command = ["false"]
    with pytest.raises(SandboxError, match="python3: not found"):
        choose_runner("docker", "cpu")


def test_it_asks_for_exactly_the_chosen_gpu_and_fails_loudly_without_it(engine, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    (engine.folder / "torch.py").write_text("raise RuntimeError('No CUDA GPUs are available')")
    with pytest.raises(SandboxError, match="No CUDA GPUs"):
        choose_runner("docker", "cuda")
    (request,) = engine.made[0].settings["device_requests"]
    assert (request["DeviceIDs"], request["Capabilities"], request["Count"]) == (["1"], [["gpu"]], 0)
    assert "CUDA_VISIBLE_DEVICES" not in engine.made[0].settings["environment"]


def test_a_daemon_on_another_machine_is_refused(engine, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", "ssh://elsewhere.invalid")
    with pytest.raises(SandboxError, match="on this machine"):
        DockerRunner()
