"""Stands in for a lane on a Ray node. A task file sets FATE. Every start is noted in the folder that argv names."""

import json
import os
import pathlib
import signal
import sys
import threading
import time
from queue import SimpleQueue

from hotloop.memory.records import Candidate, Measurement, Problem
from hotloop.memory.store import Memory

notes, node = pathlib.Path(sys.argv[1]), sys.argv[2]
orders = SimpleQueue()


def listen():
    for line in sys.stdin:
        orders.put(json.loads(line))
    os.kill(os.getpid(), signal.SIGKILL)


threading.Thread(target=listen, daemon=True).start()
memory = Memory(pathlib.Path(orders.get()["options"]["memory"]))
print(json.dumps({"ready": True}), flush=True)
while True:
    order = orders.get()
    name, folder = pathlib.Path(order["spec"]).stem, pathlib.Path(order["folder"])
    fate = order["program"].split("'")[1]
    start = {
        "task": name,
        "node": node,
        "gpu": os.environ["CUDA_VISIBLE_DEVICES"],
        "paths": [order["folder"], str(memory.path)],
        "blocked": list(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
        "critic": pathlib.Path(f"{memory.path}.critic-0.json").read_text(),
        "knows": sorted({row["task"] for row in memory.measurements()}),
    }
    with (notes / "starts").open("a") as file:
        print(json.dumps(start), file=file)
    print(f"working on {name}", file=sys.stderr, flush=True)
    while not (notes / "killed").exists() or node == (notes / "victim").read_text():
        time.sleep(0.05)
    if fate == "dies":
        os._exit(7)

    folder.mkdir(exist_ok=True)
    (folder / "kernel.py").write_text(f"# {name}")
    problem = Problem(task=name, task_hash=name, structure="", hardware="H", precision="match", frozen_weights=False)
    timing = Measurement(candidate="k", stage="measured", outcome="accepted", time_us=1.0)
    memory.remember(problem, "run", [(Candidate(id="k", origin="compiler", strategy="s"), "")], [timing])
    with open(f"{memory.path}.forecasts.jsonl", "a") as record:
        record.write(f"\n{name}")
    result = {"task": "", "status": "improved", "speedup": 2.0, "stop_reason": "finished", "task_hash": name}
    result |= {"kernel": str(folder / "kernel.py"), "folder": str(folder)}
    if fate == "asks" and not (folder / "plan.reply.md").exists():
        (folder / "plan.prompt.md").touch()
        result |= {"stop_reason": "awaiting_replies", "prompts": [str(folder / "plan.prompt.md")]}
    print(json.dumps({"result": result}), flush=True)
