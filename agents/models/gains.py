"""The critic's view of a recording: what each spot could gain, and which are not worth a search."""

from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from hotloop.agents.search.options import Options
from hotloop.agents.search.run import Stake
from hotloop.tools.judge.timing.lock import lock_for
from hotloop.tools.partition.graphs import forward_of
from hotloop.tools.partition.work import Work, work_of
from hotloop.tools.replay import storages
from hotloop.tools.replay.recording import Recording, Spot

LEAST_GAIN = 0.005  # of the whole's time
MOST_FORGONE = 0.02  # by all the regions under that together: a model may be made of nothing else


@dataclass(frozen=True)
class Prospect:
    spot: Spot
    gain_s: float  # the most that all of its calls could save
    stake: Stake | None = None
    objection: str = ""  # why it is not searched


def prospects(
    folder: Path, recording: Recording, spots: Sequence[Spot], options: Options, works: Mapping[str, Work]
) -> list[Prospect]:
    """The greatest gain first. A launch, and any spot with no critic, could gain all of its time.

    A region that is not in `works` is run on its stored inputs.
    """
    found = []
    for spot in spots:
        if spot.launch or options.critic == "off":
            found.append(Prospect(spot, spot.seconds))
            continue
        calls, work = spot.calls or 1, works.get(spot.key) or _stored_work(folder, spot)
        gain_s = calls * work.possible_gain_us(1e6 * spot.seconds / calls) / 1e6 if work else spot.seconds
        found.append(Prospect(spot, gain_s, Stake(calls, 1e6 * recording.seconds, work)))
    judged, forgone = [], 0.0
    for each in sorted(found, key=lambda each: each.gain_s):
        gain, objection = each.gain_s / (recording.seconds or 1.0), ""
        if each.stake and each.stake.work and each.stake.work.bare:
            objection = "it is only library calls, which already run as fast as a kernel of ours could"
        elif gain < LEAST_GAIN and (forgone := forgone + gain) <= MOST_FORGONE:
            objection = f"at best it would save {gain:.2%} of the time"
        judged.append(replace(each, objection=objection))
    return judged[::-1]


def _stored_work(folder: Path, spot: Spot) -> Work | None:
    inputs = storages.inputs_of(folder, spot.instances[0], spot.device)
    with closing(lock_for(spot.device)) as lock, lock.hold(), suppress(RuntimeError):  # its search will say why
        return work_of(forward_of(spot.source), inputs, spot.gradients, spot.autocast)
    return None
