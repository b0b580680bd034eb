"""Joins a running Ray cluster, and says what its nodes offer."""

import logging
import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from hotloop.tasks import TaskError
from hotloop.tools.target import Device

CONNECT_S = 10.0

# Ray reads these as it is imported. Without the second, a driver finds its own address by opening a socket towards a
# public DNS server; with it, the driver takes the address of the node that it runs on.
QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@dataclass(frozen=True)
class Node:
    id: str
    name: str
    cores: int
    devices: int


@contextmanager
def joined(address: str, device: Device | None) -> Iterator[Device]:
    """Joins a running cluster, and never starts one. Yields the device: cuda, by default, if the cluster has a GPU."""
    parts = re.fullmatch(r"\[?([\w.:-]+?)\]?:(\d{1,5})", address)
    if address != "auto" and not (parts and int(parts[2]) < 65536):
        raise TaskError(f"--ray is {address!r}: write auto, or the head's HOST:PORT")
    os.environ.update(QUIET)
    try:
        import ray
    except ImportError:
        raise TaskError("--ray needs Ray: pip install 'hotloop[ray]'") from None
    if address == "auto" and os.environ.get("RAY_ADDRESS") == "local":
        raise TaskError("RAY_ADDRESS is 'local', which would start a cluster: start one with `ray start`")
    ours = not ray.is_initialized()
    try:
        if parts:  # Ray itself retries a wrong address for many minutes
            socket.create_connection((parts[1], int(parts[2])), CONNECT_S).close()
        if ours:
            ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, RuntimeError) as error:
        advice = "Start one with `ray start`, and run hotloop on one of its nodes"
        raise TaskError(f"cannot join a Ray cluster at {address}: {str(error).rstrip('. ')}. {advice}") from None
    try:
        device = device or ("cuda" if live_nodes("cuda") else "cpu")
        if not live_nodes(device):
            raise TaskError(f"no node of the Ray cluster has a {'GPU' if device == 'cuda' else 'CPU core'} to give")
        yield device
    finally:
        if ours:
            ray.shutdown()


def live_nodes(device: Device | None) -> list[Node]:
    import ray

    nodes = []
    for row in ray.nodes():
        cores, gpus = (int(row["Resources"].get(kind, 0)) for kind in ("CPU", "GPU"))
        if row["Alive"] and (devices := gpus if device == "cuda" else min(cores, 1)):
            nodes.append(Node(row["NodeID"], f"{row['NodeManagerAddress']}-{row['NodeID'][:6]}", cores, devices))
    return nodes
