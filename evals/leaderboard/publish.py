"""Writes a leaderboard's three files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hotloop.evals.batch.reports import as_csv
from hotloop.evals.leaderboard import page
from hotloop.evals.leaderboard.columns import COLUMNS
from hotloop.evals.leaderboard.divisions import divide
from hotloop.evals.leaderboard.runs import read_runs
from hotloop.evals.leaderboard.standings import Leaderboard, Row, Table, rank
from hotloop.memory.files import write_whole
from hotloop.tasks import TaskError


def publish(folders: Sequence[Path], out: Path, title: str | None = None, note: str = "") -> Leaderboard:
    runs = read_runs(folders)
    divisions = divide(runs)
    alone = len({run.name for run in runs}) == 1
    board = rank(divisions, title or (runs[0].name if alone else "Leaderboard"), note)
    lines = [_line(number, table, row) for number, table in enumerate(board.tables, 1) for row in table.rows]
    files = {
        "index.html": page.render(board, divisions),
        "leaderboard.json": board.model_dump_json(indent=1) + "\n",
        "leaderboard.csv": as_csv(list(lines[0]) if lines else [], lines),
    }
    try:
        out.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            write_whole(out / name, text)
    except OSError as error:
        raise TaskError(f"cannot write to {out}: {error.strerror}") from None
    return board


def _line(number: int, table: Table, row: Row) -> dict[str, Any]:
    low, high = row.geomean.interval or (None, None)
    return {
        "table": number,
        "hardware": table.hardware,
        "precision": table.precision,
        "rank": row.rank,
        "entrant": row.name,
        **{column.key: column.value(row) for column in COLUMNS},
        "geomean_low": low,
        "geomean_high": high,
        "flags": "; ".join(row.flags),
        "command": "; ".join(row.commands),
    }
