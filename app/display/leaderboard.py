"""Shows a leaderboard in the terminal."""

from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table as Grid
from rich.text import Text

from hotloop.display.terminal import console, plain, say
from hotloop.evals.leaderboard.columns import COLUMNS, Column, interval_of
from hotloop.evals.leaderboard.standings import Leaderboard, Row, Table

MOST_NAME_WIDTH = 28
GAP = 3


def show_leaderboard(board: Leaderboard, folder: Path) -> None:
    screen = console()
    screen.print(Text(plain(board.title), "bold"))
    for table in board.tables:
        _show(screen, table)
    say(f"\nThe page is {folder / 'index.html'}")


def _show(screen: Console, table: Table) -> None:
    say(f"\nNot ranked with the first table: {table.apart}." if table.apart else "")
    say(f"{table.hardware}; precision {table.precision}; {len(table.tasks)} task{'s' * (len(table.tasks) != 1)}")
    say("; ".join(f"{label}: {value}" for label, value in table.conditions.items()))
    columns = [column for column in COLUMNS if any(column.value(row) is not None for row in table.rows)]
    for part in _fitting(columns, table.rows, screen.width):
        grid = Grid("#", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        grid.add_column("Entrant", max_width=MOST_NAME_WIDTH, overflow="fold")
        for column in part:
            grid.add_column(column.label, justify="right", no_wrap=True)
        for row in table.rows:
            grid.add_row(str(row.rank), Text(plain(row.name)), *(_cell(column, row) for column in part))
        screen.print()
        screen.print(grid)
    for row in table.rows:
        say(f"\n{row.name}")
        if ratio := row.against.get(table.rows[0].name):
            say(f"  {ratio.value:.2f}x {table.rows[0].name}" + (f" ({interval_of(ratio)})" if ratio.interval else ""))
        say(*(f"  ! {flag}" for flag in row.flags), *(f"  {command}" for command in row.commands))
    if table.degenerate:
        say(f"\nIn no figure, since their output is constant: {', '.join(table.degenerate)}")


def _cell(column: Column, row: Row) -> Text:
    detail = column.detail(row)
    return Text.assemble(column.text(row), (f" ({detail})" if detail else "", "dim"))


def _fitting(columns: Sequence[Column], rows: Sequence[Row], width: int) -> list[list[Column]]:
    """A narrow terminal gets the columns in several tables, and never a figure cut short."""
    names = min(MOST_NAME_WIDTH, max((Text(row.name).cell_len for row in rows), default=0))
    room, used = width - len(str(len(rows))) - GAP - max(names, len("Entrant")), width
    parts: list[list[Column]] = []
    for column in columns:
        needs = GAP + max(len(column.label), *(len(_cell(column, row)) for row in rows))
        if used + needs > room:
            parts.append([])
            used = 0
        parts[-1].append(column)
        used += needs
    return parts
