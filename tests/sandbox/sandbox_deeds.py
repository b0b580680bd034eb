"""What the tests ask a worker to do. Every deed is bounded, so a cap that fails harms nothing."""

import ctypes
import mmap
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

MIB = 2**20
calls = 0


def do(message, fds):
    try:
        return {"result": globals()[message.pop("deed")](*fds, **message)}
    except OSError as error:
        return {"errno": error.errno}


def echo(value):
    return value


def count():
    global calls
    calls += 1
    return calls


def fail():
    raise ValueError("\x1b[2Jthe deed failed")


def segfault():
    ctypes.string_at(0)


def leave():
    os._exit(3)


def be_killed():
    os.kill(os.getpid(), 9)


def hang():
    time.sleep(60)


def double_in_place(fd):
    with mmap.mmap(fd, 0) as shared:
        shared[:] = bytes(2 * byte for byte in shared[:])


def variables():
    return dict(os.environ)


def read(path):
    return Path(path).read_text()


def write(path, mib=0):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file:
        for _ in range(mib):
            file.write(bytes(MIB))
    return os.path.getsize(path)


def make_files(number):
    for index in range(number):
        Path(str(index)).touch()
    hang()


def connect(address):
    with socket.socket(socket.AF_UNIX if isinstance(address, str) else socket.AF_INET) as client:
        client.settimeout(5)
        client.connect(address if isinstance(address, str) else tuple(address))
    return "connected"


def leave_daemon(mark, then_hang=False):
    script = f"import os, time\nif not os.fork(): os.setsid(); time.sleep(60)  # {mark}"
    subprocess.run([sys.executable, "-S", "-c", script])
    if then_hang:
        hang()


def hold_memory(mib, how):
    if how == "children":
        script = f"import time; held = b'x' * {mib // 8 * MIB}; time.sleep(60)"
        held = [subprocess.Popen([sys.executable, "-S", "-c", script]) for _ in range(8)]
    elif how == "memfd":
        held = os.memfd_create("held")
        for _ in range(mib):
            os.write(held, bytes(MIB))
    else:
        held = b"x" * (mib * MIB)
    hang()


def reserve_addresses(gib):
    with mmap.mmap(-1, gib * 2**30, flags=mmap.MAP_PRIVATE, prot=0) as reserved:
        return len(reserved)


def spawn(number):
    started = []
    for _ in range(number):
        try:
            started.append(subprocess.Popen(["sleep", "60"]))
        except BlockingIOError:
            break
    for process in started:
        process.kill()
    return len(started)


def shout(mib):
    for _ in range(mib):
        print("x" * MIB)


def status():
    return dict(line.split(":\t", 1) for line in Path("/proc/self/status").read_text().splitlines() if ":\t" in line)


def open_files():
    paths = [path for path in Path("/proc/self/fd").iterdir() if path.is_symlink()]
    return sorted(os.readlink(path).partition(":")[0] for path in paths)


def run(command):
    return subprocess.run(command).returncode


def reply_with_bytes(hexadecimal):
    (channel,) = [int(fd) for fd in os.listdir("/proc/self/fd") if Path(f"/proc/self/fd/{fd}").is_socket()]
    os.write(channel, bytes.fromhex(hexadecimal))
    hang()


def build(answer, stall=False):
    """Builds as torch builds extensions: in a folder named after the extension, under a lock file."""
    folder = Path(os.environ["TORCH_EXTENSIONS_DIR"], "my_ext")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "lock").touch(exist_ok=False)
    if stall:
        hang()
    (folder / "main.c").write_text(f"int answer(void) {{ return {answer}; }}")
    subprocess.run(["cc", "-shared", "-fPIC", "main.c", "-o", "my_ext.so"], cwd=folder, check=True)
    return ctypes.CDLL(str(folder / "my_ext.so")).answer()


def on_gpu(index):
    import torch

    return torch.arange(4, device="cuda")[torch.tensor([index], device="cuda")].item()
