import pytest

from hotloop.agents.search.options import Options
from hotloop.agents.search.result import Result
from hotloop.evals.batch import reports
from hotloop.evals.batch.jobs import Job
from hotloop.evals.leaderboard.publish import publish
from hotloop.memory.events import EventLog


class Runs:
    """Writes batch folders. A task is a speedup, None for a failure, or the fields of its result with its `events`."""

    def __init__(self, folder):
        self.folder, self.out, self.made = folder, folder / "board", []

    def add(self, name, tasks, hardware="H100", about=None, **options):
        folder, options = self.folder / f"run{len(self.made)}", Options(**options)
        tasks = tasks if isinstance(tasks, dict) else {f"t{number}": task for number, task in enumerate(tasks)}
        results = {}
        for number, (task, given) in enumerate(tasks.items()):
            if given == "pending":
                results[Job("", task, task)] = None
                continue
            place = folder / "tasks" / str(number)
            place.mkdir(parents=True)
            fields = dict(given) if isinstance(given, dict) else {"speedup": given}
            log = EventLog(place / "events.jsonl", "run")
            for event in fields.pop("events", []):
                log.append(event)
            for file, text in fields.pop("files", {}).items():
                (place / file).parent.mkdir(exist_ok=True)
                (place / file).write_text(text)
            speedup = fields.get("speedup")
            usual = {
                "status": "failed" if speedup is None else "improved" if speedup > 1 else "kept_baseline",
                "time_us": speedup and 100 / speedup,
                "stop_reason": "finished",
                "task_hash": task,
                "hardware": hardware,
                "folder": f"/somewhere/else/{number}",
            }
            results[Job("", task, task)] = Result(task=task, **usual | fields)
        about = {"name": name, "starting_memory": "empty", "command": f"hotloop batch {name}"} | (about or {})
        reports.write(folder, results, options, 1.0, False, **about)
        self.made.append(folder)
        return folder

    def board(self):
        return publish(self.made, self.out)

    def rows(self):
        (table,) = self.board().tables
        return {row.name: row for row in table.rows}


@pytest.fixture
def runs(tmp_path):
    return Runs(tmp_path)
