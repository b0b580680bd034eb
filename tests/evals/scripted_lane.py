"""Stands in for a lane. A task file holds one word that says what happens to it; every start is noted beside it."""

import json
import os
import pathlib
import sys
import time

json.loads(sys.stdin.readline())
print(json.dumps({"ready": True}), flush=True)
for line in sys.stdin:
    order = json.loads(line)
    task = pathlib.Path(order["spec"])
    fate, starts = task.read_text(), task.with_suffix(".starts")
    first = not starts.exists()
    with starts.open("a") as file:
        start = {"pid": os.getpid(), "gpu": os.environ.get("CUDA_VISIBLE_DEVICES"), **order["options"]}
        print(json.dumps(start), file=file)
    if fate == "dies" or (fate == "dies_once" and first):
        os._exit(7)
    while fate == "meets" and len(list(task.parent.glob("*.starts"))) < len(list(task.parent.glob("*.py"))):
        time.sleep(0.01)
    time.sleep({"hangs": 600, "slow": 0.3}.get(fate, 0))
    result = {"task": "", "status": "improved", "speedup": 2.0, "stop_reason": "finished"}
    if fate == "crowded" and first:
        result |= {"status": "failed", "speedup": None, "out_of_memory": True}
    if fate == "costly":
        result |= {"stop_reason": "max_usd"}
    if fate == "asks" and not task.with_suffix(".reply.md").exists():
        task.with_suffix(".prompt.md").touch()
        result |= {"stop_reason": "awaiting_replies", "prompts": [str(task.with_suffix(".prompt.md"))]}
    print(json.dumps({"result": result, "healthy": fate != "poisons"}), flush=True)
