"""Where the marks of the page's charts go, in percent of their boxes, so that text keeps its size on any screen."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from hotloop.evals.leaderboard.standings import Curves, Table

COSTS = {
    "gpu_s": "Device seconds",
    "measurements": "Candidates",
    "seconds": "Wall seconds",
    "tokens": "Tokens",
    "usd": "Dollars",
}


@dataclass(frozen=True)
class Plot:
    across: list[tuple[float, str]]  # ticks
    down: list[tuple[float, str]]
    paths: dict[str, str]  # by entrant, in a box of 100 by 100


def plot(curves: Curves) -> Plot:
    most = curves.budgets[-1]
    speedups = _ticks(1.0, max(1.1, *(max(line) for line in curves.geomeans.values())), cover=True)

    def x(budget: float) -> float:
        return round(100 * budget / most, 1)

    def y(speedup: float) -> float:
        return round(100 * (speedups[-1] - speedup) / (speedups[-1] - 1), 1)

    paths = {}
    for name, line in curves.geomeans.items():
        changes = zip(curves.budgets[1:], line[1:], line, strict=False)
        steps = "".join(f"H{x(budget)}V{y(speedup)}" for budget, speedup, before in changes if speedup != before)
        paths[name] = f"M0 {y(line[0])}{steps}H100"
    return Plot(
        across=[(x(budget), _short(budget)) for budget in _ticks(0.0, most, cover=False)],
        down=[(y(speedup), f"{speedup:g}x") for speedup in speedups],
        paths=paths,
    )


def ruler(table: Table) -> Callable[[float], float]:
    """One logarithmic scale, from 1, for every row's interval."""
    top = max(max(row.geomean.interval or (row.geomean.value,)) for row in table.rows)
    return lambda speedup: round(4 + 92 * math.log(speedup) / math.log(max(top, 1.1)), 1)


def _ticks(low: float, high: float, cover: bool) -> list[float]:
    """At most six round numbers from `low`. With `cover`, the last is at or past `high`."""
    power = 10 ** math.floor(math.log10((high - low) / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 5 >= high - low)
    count = math.ceil((high - low) / step - 1e-9) if cover else math.floor((high - low) / step + 1e-9)
    return [round(low + number * step, 10) for number in range(count + 1)]


def _short(number: float) -> str:
    return f"{number / 1e6:g}M" if number >= 1e6 else f"{number / 1e3:g}k" if number >= 1e3 else f"{number:g}"
