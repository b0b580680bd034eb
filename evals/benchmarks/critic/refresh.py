"""Computes a file's features again from its moves, so that a new feature needs no new measurement.

python -m hotloop.evals.benchmarks.critic.refresh memory/data/h100-pool.jsonl KernelBench/level{1,2} suite
"""

import argparse
import json
from pathlib import Path

from hotloop.memory.files import write_whole
from hotloop.tasks import TaskError, expand, load_task
from hotloop.tools import compiler
from hotloop.tools.ir import measures
from hotloop.tools.moves import parse_move
from hotloop.tools.schedules.script import Script


def refresh(path: Path, specs: list[str], size: str) -> None:
    rows = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
    named = {Path(spec).stem: spec for spec in specs}
    for name in dict.fromkeys(row["task"] for row in rows):
        if name not in named:
            raise TaskError(f"{path} has rows of {name}, which is not among the tasks given")
        trace = compiler.trace(*load_task(named[name], device="cpu", size=size).sketch())
        for row in rows:
            if row["task"] == name and row["moves"] is not None:
                script = Script(trace.start(row["library"]).program).then(*map(parse_move, row["moves"]))
                row["features"] = measures.features(script.program)
    write_whole(path, "".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("tasks", nargs="+", help="folders of tasks, or suite")
    parser.add_argument("--size", default="cuda", help="at which our own ops were measured. Default: cuda")
    given = parser.parse_args()
    try:
        refresh(given.file, [spec for each in given.tasks for spec in expand(each)], given.size)
    except (TaskError, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
