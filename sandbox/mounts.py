"""What a bubblewrap sandbox can see: the system, Python, hotloop, and one writable folder."""

import importlib.util
import os
import shutil
import site
import sys
from pathlib import Path

from hotloop.sandbox import environment
from hotloop.sandbox.runner import WorkerSpec

FOLDER = "/tmp/worker"
WRITABLE = ("/tmp", "/dev/shm")

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store", "/gnu/store")
_SETTINGS = ("/etc/alternatives", "/etc/ld.so.cache", "/etc/ld.so.conf", "/etc/ld.so.conf.d", "/etc/os-release")
_CPU_FACTS = ("/sys/devices/system/cpu", "/sys/devices/system/node")
_PARTS = ("hotloop", "hotloop.sandbox", "hotloop.tasks", "hotloop.tools")


def arguments(spec: WorkerSpec) -> list[str]:
    size = str(spec.limits.disk_bytes)
    words = ["--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts", "--hostname", "sandbox"]
    words += ["--die-with-parent", "--new-session", "--cap-drop", "ALL", "--proc", "/proc", "--dev", "/dev"]
    for folder in WRITABLE:
        words += ["--perms", "1777", "--size", size, "--tmpfs", folder]
    words += ["--perms", "0777", "--dir", FOLDER]
    for path in _SYSTEM:
        words += ["--symlink", os.readlink(path), path] if os.path.islink(path) else ["--ro-bind-try", path, path]
    on_gpu = spec.device.startswith("cuda")
    for path in [*_SETTINGS, *(["/sys"] if on_gpu else _CPU_FACTS), *_software(spec)]:
        # Left to itself, bwrap makes parents that only their owner may enter.
        words += ["--dir", os.path.dirname(path), "--ro-bind-try", path, path]
    for node in _gpu_nodes() if on_gpu else []:
        words += ["--dev-bind", node, node]
    return [*words, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", FOLDER]


def import_path() -> list[str]:
    return [os.path.abspath(entry) if os.path.exists(entry or ".") else entry for entry in sys.path]


def pythonpath() -> list[str]:
    return [os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]


def package_folders() -> dict[str, Path]:
    """An editable install keeps each part of hotloop in its own folder."""
    specs = {name: importlib.util.find_spec(name) for name in _PARTS}
    return {name: Path(spec.origin).parent for name, spec in specs.items() if spec and spec.origin}


def entry_location(entry: str) -> Path | None:
    """The file or package that holds an entry point."""
    spec = importlib.util.find_spec(entry.partition(":")[0].partition(".")[0])
    if spec is None or not spec.has_location or spec.origin is None:
        return None
    return Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)


def _software(spec: WorkerSpec) -> list[str]:
    """Installed code only. A project folder that is merely on sys.path stays hidden, with any .env in it."""
    prefixes = {sys.prefix, sys.base_prefix, sys.exec_prefix, sys.base_exec_prefix}
    paths = [Path(prefix, part) for prefix in prefixes for part in ("bin", "lib", "lib64", "include", "pyvenv.cfg")]
    paths += [Path(prefix, part) for prefix in prefixes for part in _conda_toolchain(Path(prefix))]
    paths += [Path(folder) for folder in site.getsitepackages()]
    paths += [Path(folder) for folder in import_path() if _holds_installed_packages(Path(folder))]
    paths += [*package_folders().values(), *filter(None, map(entry_location, (spec.entry, "torch", "triton")))]
    paths += _toolchain()
    forms = {Path(form(path)) for path in paths if path.exists() for form in (os.path.abspath, os.path.realpath)}
    # No setting may expose the home folder or the shared caches as a whole, or cover the writable folder.
    hidden = [Path.home(), Path.home().resolve(), environment.home(), Path(FOLDER)]
    forms = {path for path in forms if not any(secret.is_relative_to(path) for secret in hidden)}
    covered = {*forms, *map(Path, _SYSTEM)}
    return sorted(str(path) for path in forms - set(map(Path, _SYSTEM)) if covered.isdisjoint(path.parents))


def _conda_toolchain(prefix: Path) -> list[str]:
    return ["libexec", "nvvm", "targets", *(path.name for path in prefix.glob("*-conda-linux-gnu"))]


def _holds_installed_packages(folder: Path) -> bool:
    return folder.is_dir() and any(folder.glob("*.dist-info"))


def _toolchain() -> list[Path]:
    variables = environment.inherited()
    lists = ("CUDA_HOME", "CUDA_PATH", "ROCM_PATH", "LD_LIBRARY_PATH", "LIBRARY_PATH", "CPATH", "TRITON_LIBCUDA_PATH")
    entries = [entry for name in (*lists, "TRITON_PTXAS_PATH") for entry in variables.get(name, "").split(os.pathsep)]
    paths = [Path(entry) for entry in entries if os.path.isabs(entry)]
    for program in ("nvcc", "ninja", variables.get("CC", "cc"), variables.get("CXX", "c++")):
        if found := shutil.which(program, path=variables["PATH"]):
            prefix = Path(found).resolve().parent.parent
            paths.append(Path(found))
            if (prefix / "nvvm").exists() or (prefix / "libexec" / "gcc").exists():
                paths.append(prefix)
    return paths


def _gpu_nodes() -> list[str]:
    return [str(path) for pattern in ("nvidia*", "kfd", "dri", "dxg") for path in Path("/dev").glob(pattern)]
