"""How a run of `hotloop overlap` ended."""

from hotloop.agents.search.result import Result
from hotloop.tools.judge.results import CaseResult
from hotloop.tools.overlap.messages import Occupancy


class OverlapResult(Result):
    """`speedup` is over the faster of two baselines: serial, and two plain streams. Either may be the winner, which
    `strategy`, `time_us` and `kernel` describe. `floor_us` is the larger of the compute and the communication.
    """

    world_size: int
    label: str  # what must be said beside every time, such as "one GPU, emulated communication"
    levers: dict[str, bool | int | str]
    speedup_serial: float
    speedup_serial_interval: tuple[float, float] | None = None
    compute_us: float
    communication_us: float
    occupancy: Occupancy | None = None
    race_us: dict[str, list[float]]  # by strategy, a time for each round
    cases: list[CaseResult]
