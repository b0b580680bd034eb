"""Finds damage in the compile caches under HOTLOOP_HOME. Triton and Inductor would load such a file on every run."""

import codecs
import json
import shutil
import struct
import time
from contextlib import suppress
from pathlib import Path

from hotloop.sandbox.environment import home

SETTLED_S = 2.0  # a younger file may still be written by another process
_HEAD_BYTES = 4096
_TEXT = (".py", ".cpp", ".source", ".ttir", ".ttgir", ".llir", ".ptx")
# Of a 64-bit ELF file: its magic, where the program and section headers start, and the size and count of each.
_ELF = struct.Struct("<4s28xQQ6xHHHH")


def drop_damaged(failure: str) -> list[Path]:
    """Removes what is damaged, and any Python file that `failure` names. It opens every file, so call it seldom."""
    dropped = []
    for cache in ("inductor", "triton"):
        for path in list((home() / "cache" / cache).rglob("*.*")):
            with suppress(OSError):
                named = path.suffix == ".py" and str(path) in failure
                if path.stat().st_mtime < time.time() - SETTLED_S and (named or not _whole(path)):
                    # Triton takes a kernel's files for granted if one of them is there.
                    if cache == "triton" and path.parent.name != cache:
                        shutil.rmtree(path.parent)
                    else:
                        path.unlink()
                    dropped.append(path)
    return dropped


def _whole(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    try:
        if path.suffix in (".so", ".cubin"):
            magic, programs, sections, program_bytes, program_count, section_bytes, count = _ELF.unpack_from(head)
            end = max(programs + program_bytes * program_count, sections + section_bytes * count)
            return magic == b"\x7fELF" and end <= path.stat().st_size
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix in _TEXT:
            return bool(codecs.getincrementaldecoder("utf-8")().decode(head)) and b"\0" not in head
    except (ValueError, struct.error):
        return False
    return True
