"""Messages on a unix socket: a length, then JSON, with file descriptors alongside."""

import json
import os
import socket
import struct
from collections.abc import Sequence
from typing import Any

Message = dict[str, Any]
HEADER = struct.Struct("!I")
MAX_FDS = 250  # the kernel passes at most 253 in one message


def encode(message: Message) -> bytes:
    body = json.dumps(message).encode()
    return HEADER.pack(len(body)) + body


def send(channel: socket.socket, message: Message, fds: Sequence[int] = ()) -> None:
    if len(fds) > MAX_FDS:
        raise ValueError(f"one message carries at most {MAX_FDS} file descriptors, not {len(fds)}")
    data = encode(message)
    sent = socket.send_fds(channel, [data], fds) if fds else 0
    if sent < len(data):
        channel.sendall(data[sent:])


def receive(channel: socket.socket) -> tuple[Message, list[int]]:
    """Blocks, and believes the sender: never use it on a worker's replies. Raises EOFError when the sender is gone."""
    header, fds, _, _ = socket.recv_fds(channel, HEADER.size, MAX_FDS)
    for fd in fds:
        os.set_inheritable(fd, False)
    (length,) = HEADER.unpack(header + _read(channel, HEADER.size - len(header)))
    return json.loads(_read(channel, length)), fds


def _read(channel: socket.socket, count: int) -> bytes:
    data = bytearray()
    while len(data) < count:
        chunk = channel.recv(count - len(data))
        if not chunk:
            raise EOFError
        data += chunk
    return bytes(data)
