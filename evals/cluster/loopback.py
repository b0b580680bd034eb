"""A Ray cluster of several nodes on this machine that talks to nothing else, for tests and measurements."""

import os
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tenacity import retry, retry_if_exception_message, stop_after_attempt

from hotloop.evals.cluster.ray_lanes import QUIET

# New namespaces: the network's has only loopback, and the processes' ends them all with the first.
_UNSHARE = ("unshare", "--map-root-user", "--net", "--pid", "--fork", "--mount-proc", "--kill-child")
_ISOLATE = (*_UNSHARE, "sh", "-c", 'ip link set lo up && exec "$@"', "sh")

_SYSTEM = {
    "health_check_initial_delay_ms": 1000,
    "health_check_period_ms": 1000,
    "enable_worker_prestart": False,
    "enable_metrics_collection": False,
}


def isolated(command: Sequence[str]) -> list[str]:
    """The command inside a loopback-only network namespace, where one can be made."""
    with suppress(OSError):
        if subprocess.run([*_ISOLATE, "true"], capture_output=True).returncode == 0:
            return [*_ISOLATE, *command]
    return list(command)


@contextmanager
def loopback_cluster(*nodes: dict[str, int]) -> Iterator[Any]:
    """Each node is given as Ray's `num_cpus` and `num_gpus`, the head first. Yields a `ray.cluster_utils.Cluster`.

    It changes this process's environment for good, HOME included, and must come before Ray is imported.
    """
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as scratch:
        # Even with usage statistics and the dashboard off, a head asks three clouds' metadata servers where it runs,
        # unless it finds this file.
        Path(scratch, "ray_bootstrap_config.yaml").write_text("{}\n")
        os.environ.pop("RAY_ADDRESS", None)
        os.environ.update(QUIET, HOME=scratch, RAY_TMPDIR=scratch)
        # A head also reports once that its reports are off. It cannot if the address is none.
        os.environ["RAY_USAGE_STATS_REPORT_URL"] = "off"
        cluster = _start(nodes)
        try:
            yield cluster
        finally:
            cluster.shutdown()


# Ray gives a node a fixed 30 s to start, which a busy machine can miss.
@retry(retry=retry_if_exception_message(match=".*timed out during startup"), stop=stop_after_attempt(3), reraise=True)
def _start(nodes: Sequence[dict[str, int]]) -> Any:
    from ray.cluster_utils import Cluster

    cluster: Any = Cluster()
    # A node at 127.0.0.1 listens only there. Ray asks a metadata server about TPUs if it counts any.
    common = {"node_ip_address": "127.0.0.1", "include_dashboard": False, "resources": {"TPU": 0}}
    try:
        cluster.add_node(**nodes[0], **common, no_monitor=True, include_log_monitor=False, _system_config=_SYSTEM)
        for node in nodes[1:]:
            cluster.add_node(**node, **common)
    except BaseException:
        cluster.shutdown()
        raise
    return cluster
