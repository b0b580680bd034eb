"""Runs a batch on a real two-node Ray cluster, kills the second node in mid-batch, and then resumes."""

import json
import sys
import threading
import time
from pathlib import Path

from hotloop.agents.search.options import Options
from hotloop.evals.batch.driver import run_batch
from hotloop.evals.batch.jobs import list_jobs
from hotloop.evals.cluster.loopback import loopback_cluster
from hotloop.evals.cluster.ray_lanes import ClusterDispatcher
from hotloop.evals.cluster.remote_lane import RemoteLane

notes, driver = Path(sys.argv[1]), Path(sys.argv[2])
command = (sys.executable, str(Path(__file__).with_name("cluster_lane.py")), str(notes))
LISTENING = "0A"


class ScriptedLane(RemoteLane):
    def start(self, version):
        import ray

        from hotloop.evals.batch import dispatch

        dispatch.COMMAND = (*command, ray.get_runtime_context().get_node_id())
        super().start(version)


def kill_when_all_lanes_work(cluster, victim):
    while not (notes / "starts").exists() or len((notes / "starts").read_text().splitlines()) < 3:
        time.sleep(0.05)
    rows = [line.split() for name in ("tcp", "tcp6") for line in Path(f"/proc/net/{name}").read_text().splitlines()]
    (notes / "listeners").write_text(json.dumps([row[1].split(":")[0] for row in rows if row[3] == LISTENING]))
    cluster.remove_node(victim, allow_graceful=False)
    (notes / "killed").touch()


def batch(address):
    jobs = list_jobs([str(driver / "suite")], (), (), None)
    return run_batch(jobs, Options(memory=str(driver / "memory.sqlite")), driver / "out", ray=address)


ClusterDispatcher.lane_class = ScriptedLane
with loopback_cluster({"num_cpus": 2, "num_gpus": 2}, {"num_cpus": 1, "num_gpus": 1}) as cluster:
    (victim,) = cluster.worker_nodes
    (notes / "victim").write_text(victim.node_id)
    threading.Thread(target=kill_when_all_lanes_work, args=(cluster, victim), daemon=True).start()
    first = batch(cluster.address)
    (notes / "journal").write_bytes((driver / "out" / "journal.jsonl").read_bytes())
    for task in first["tasks"]:
        for prompt in task["prompts"]:
            Path(prompt).with_name("plan.reply.md").write_text("a plan")
    (notes / "summaries").write_text(json.dumps([first, batch("auto")]))
