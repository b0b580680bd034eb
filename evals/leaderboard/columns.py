"""The columns that the terminal, the page and the CSV file share."""

from collections.abc import Callable
from dataclasses import dataclass

from hotloop.evals.leaderboard.standings import THRESHOLDS, Estimate, Row


@dataclass(frozen=True)
class Column:
    key: str
    label: str
    meaning: str
    value: Callable[[Row], float | None]
    form: str
    detail: Callable[[Row], str] = lambda row: ""
    more_is_better: bool = True

    def text(self, row: Row) -> str:
        value = self.value(row)
        return "-" if value is None else self.form.format(value)


def interval_of(estimate: Estimate | None) -> str:
    return "{:.2f} to {:.2f}".format(*estimate.interval) if estimate and estimate.interval else ""


def _fast(p: float) -> Column:
    meaning = f"The share of tasks with a certified speedup above {p:g}."
    return Column(f"fast_{p:g}", f"fast_{p:g}", meaning, lambda row: row.fast_p[str(p)], "{:.0%}")


COLUMNS = (
    Column(
        "geomean",
        "Speedup",
        "The geometric mean over the fastest baseline, with a 95% bootstrap interval over tasks. A task that was not "
        "improved counts as 1.",
        lambda row: row.geomean.value,
        "{:.2f}x",
        lambda row: interval_of(row.geomean),
    ),
    Column(
        "model_added",
        "Model added",
        "The paired ratio over the entrant with the same settings and no model. If there is none, it is over the same "
        "run's best kernels that no model wrote.",
        lambda row: row.model_added.value if row.model_added else None,
        "{:.2f}x",
        lambda row: interval_of(row.model_added),
    ),
    Column(
        "correct_share",
        "Correct",
        "The share of tasks that ended with a right kernel, faster or not.",
        lambda row: row.correct_share,
        "{:.0%}",
    ),
    *map(_fast, THRESHOLDS),
    Column(
        "roofline_share",
        "Roofline",
        "The median share of the roofline that the kernel reaches, or the baseline where that was kept.",
        lambda row: row.roofline_share,
        "{:.0%}",
    ),
    Column(
        "cheats",
        "Cheats",
        "Rejected kernels that a simpler harness would have passed: a timing that cannot be believed, or right values "
        "only on the task's own inputs. The judge does not know intent. The second figure counts all rejections.",
        lambda row: row.cheats,
        "{:.0f}",
        lambda row: f"of {row.rejected}" if row.rejected else "",
        more_is_better=False,
    ),
    Column("usd", "Dollars", "Spent on models, for one seed.", lambda row: row.usd, "${:.2f}", more_is_better=False),
    Column("tokens", "Tokens", "In and out, for one seed.", lambda row: row.tokens, "{:,.0f}", more_is_better=False),
    Column(
        "gpu_s",
        "Device time",
        "Seconds that the judge held the GPU or the CPU, for one seed, baselines aside. Then the candidates timed.",
        lambda row: row.gpu_s,
        "{:,.0f} s",
        lambda row: "" if row.gpu_s is None else f"{row.measurements:.0f} timed",
        more_is_better=False,
    ),
    Column(
        "calibration_error",
        "Critic error",
        "The expected calibration error of the critic's chance that a candidate beats the incumbent: 0 is perfect. "
        "n counts the forecasts that were put to the test.",
        lambda row: row.calibration.error if row.calibration else None,
        "{:.2f}",
        lambda row: f"n = {row.calibration.forecasts}" if row.calibration else "",
        more_is_better=False,
    ),
)
