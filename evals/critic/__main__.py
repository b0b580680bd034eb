"""All of the critic's figures for one machine: a dense pool, its ablations, a forecaster, and live searches.

python -m hotloop.evals.critic --device cuda --out runs/critic

The live searches' forecaster is trained without their tasks. The same command goes on where it was stopped.
"""

import argparse
import random
import sys
from pathlib import Path

from hotloop.agents.forecast import storage, training
from hotloop.agents.options import Options
from hotloop.agents.workbench import Workbench
from hotloop.evals.critic import ablate, live, pool
from hotloop.memory.files import write_whole
from hotloop.tasks import TaskError, expand, load_task


def run(given: argparse.Namespace) -> None:
    out, specs = given.out, [spec for each in given.tasks for spec in expand(each)]
    out.mkdir(parents=True, exist_ok=True)
    options = Options(device=given.device, memory="off", compile_baseline=not given.eager_only)
    with Workbench(options) as bench:
        for line in pool.grow(out / "pool.jsonl", specs, bench, given.size, given.candidates, seed=0):
            print(line, file=sys.stderr)
        tasks = storage.read_tasks([out / "pool.jsonl"], None, "")
        if not (out / "offline.md").exists():
            storage.save(training.train(tasks)[0], out / "critic.json")
            write_whole(out / "offline.md", ablate.ablate(out / "pool.jsonl", 3, out / "reliability.svg") + "\n")
        print((out / "offline.md").read_text(encoding="utf-8"), flush=True)

        chosen = random.Random(0).sample(specs, min(given.live, len(specs)))
        contested = [load_task(spec, device=bench.target.device, size=given.size) for spec in chosen]
        if not (rest := [task for task in tasks if task[0].task_hash not in {each.hash for each in contested}]):
            raise TaskError("the live searches leave no task to train on: lower --live")
        learned, duels = training.train(rest)[0], []
        for seed in range(given.seeds):
            for task in contested:
                print(f"{task.name}, seed {seed}: searching without the critic, then with it", file=sys.stderr)
                duels.append(live.duel(task, options.model_copy(update={"seed": seed}), bench, learned, out))
    if duels:
        write_whole(out / "live.md", live.summary(duels) + "\n")
        print((out / "live.md").read_text(encoding="utf-8"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", default=["suite"], help="task files, folders or our ops. Default: suite")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--device", choices=("cpu", "cuda"))
    parser.add_argument("--size", help="of our own ops: tiny, cpu or cuda")
    parser.add_argument("--candidates", type=int, default=50, help="for each task of the pool")
    parser.add_argument("--live", type=int, default=12, help="how many of the tasks are searched")
    parser.add_argument("--seeds", type=int, default=1, help="of the live searches")
    parser.add_argument("--eager-only", action="store_true", help="skip torch.compile: quicker, but speedups flatter")
    try:
        run(parser.parse_args())
    except (TaskError, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
