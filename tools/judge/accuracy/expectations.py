"""What a kernel may give in each case: the truth that describes the op, and what near ties leave open."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from hotloop.tasks.errors import TaskError, blame
from hotloop.tools.judge.accuracy import seeds
from hotloop.tools.judge.accuracy.bounds import Bounds
from hotloop.tools.judge.accuracy.cases import WAYS, Case, Way, own_case
from hotloop.tools.judge.accuracy.decisions import FIRST_WINS
from hotloop.tools.judge.accuracy.rule import FLOORS, Errors, Expected, as_real, errors, inexact, passes, share_unlike
from hotloop.tools.judge.accuracy.shadow import Leaning
from hotloop.tools.judge.accuracy.truth import Truth
from hotloop.tools.judge.buffers.stage import Stage
from hotloop.tools.judge.results import Precision
from hotloop.tools.judge.worker.messages import Traits
from hotloop.tools.judge.worker.step import is_gradient

_CANCELLED = 1e-10  # of the largest gradient: no more than float64's rounding leaves of terms that cancel
_SAVED_ERROR = 3 * 2.0**-23
_KEPT_BYTES = 64 << 20  # a truth this small is kept for the next candidate
_SIDES = (1, -1, FIRST_WINS, -3, 4, -5, 6, -7, 8, -9, 10, -11)  # beyond the first two, for ties between more than two
_FLIPPED = 0.02  # the share of an op's results whose flips count as noise. More would admit a dropped cast
_OPEN = 0.5  # of a result's elements and of its RMS: if near ties move more, the case tells nothing

Band = tuple[Tensor, Tensor]  # the least and the greatest value of each element


class Broken(Exception):
    """A case breaks the reference."""


@dataclass
class _Known:
    expected: list[Expected]
    plain: list[Expected | None] | None = None
    bands: dict[bool, list[Band]] = field(default_factory=dict)  # by thoroughness


class Expectations:
    def __init__(self, stage: Stage, traits: Traits, precision: Precision) -> None:
        self._stage = stage
        self.traits = traits
        self._precision = precision
        self._truth = Truth(stage.signature, stage.outputs, stage.mutated, whole_bytes=stage.memory_bytes // 10)
        self._slots = [*stage.outputs, *(stage.signature.slots[index] for index in stage.mutated)]
        self._shapes = [slot.shape for slot in self._slots]
        self._slots += stage.transposed().values()
        self._known: dict[Case, _Known] = {}
        self._varied: dict[Case, Case] = {}
        self.spread: dict[Case, dict[int, Errors]] = {}  # by result: what near ties add once they are summed over
        self.own = own_case(stage.seed)
        self._typed, self._has_nan, self._has_fills = traits.typed, False, False
        self.promoted = False  # it needs the second truth, and only the first could be computed
        self._has_near_ties = traits.jumps or traits.casts
        try:
            own = self.expected(self.own)
        except Broken:
            # Only the first takes sparse tensors, and only the second an op that has no float64.
            self._typed, self.promoted = not self._typed, self._typed
            self._has_near_ties &= self._typed
            own = self.expected(self.own)
        self._has_nan, self._has_fills = _has_nan(own), any(one.fills is not None for one in own)

    def expected(self, case: Case) -> list[Expected]:
        if case not in self._known:
            self.forget(keep_own=True)
            values = self._compute(case, self._leaning(0) if self._typed else None)
            with self._stage.phase("compare"):
                expected = _with_cancelled([self._expect(case, place, value) for place, value in enumerate(values)])
            if (case.draw or case.integers) and not self._has_nan and _has_nan(expected):
                raise Broken("the reference gives NaN")
            self._known[case] = _Known(expected)
        return self._known[case].expected

    def forget(self, keep_own: bool) -> None:
        """Drops the truths that take much memory, and those that will not be asked for again."""
        for case, known in list(self._known.items()):
            large = sum(one.values.nbytes for one in known.expected) > _KEPT_BYTES
            if case.name == "timed" or case.name.endswith("+") or (large and not (keep_own and case == self.own)):
                del self._known[case]
            elif large:
                known.plain, known.bands = None, {}

    def plain(self, case: Case) -> list[Expected | None]:
        """Plain float64, for each result in which it lies within one rounding of the second truth."""
        expected = self.expected(case)
        known = self._known[case]
        if known.plain is None:
            try:
                values = self._compute(case, None) if self._typed else []
            except Broken:
                values = []
            known.plain = [
                replace(one, values=values[place]) if values and _agree(one, values[place]) else None
                for place, one in enumerate(expected)
            ]
        return known.plain

    def nearest(self, case: Case, results: Sequence[Tensor], thorough: bool = False) -> list[Expected]:
        """The truth, with its near ties settled as near to `results` as noise allows.

        `thorough` also tries ties between more than two, which takes many more runs.
        """
        expected = self.expected(case)
        if not self._has_near_ties or (thorough and not self.traits.selections):
            return expected
        bands = self._known[case].bands.get(thorough) or self._bands(
            case, results[: len(self._stage.outputs)], thorough
        )
        return [one.nearest(result, *band) for one, result, band in zip(expected, results, bands, strict=True)]

    def cancellation(self, case: Case) -> dict[int, Errors]:
        """How far each gradient moves when all that forward saves is a few float32 ulps larger.

        A saturated softmax's backward is a difference of two large terms. Eager computes both from the same saved
        values and gets zero. A kernel that computes them again, or in another order, gets their rounding error.
        """

        def moved(saved: Tensor) -> Tensor:
            return saved * (1 + _SAVED_ERROR) if saved.is_floating_point() else saved

        expected = self.expected(case)
        try:
            plain = self._compute(case, None) if self._typed else [one.values for one in expected]
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, moved):
                others = self._compute(case, None)
        except Broken:
            return {}
        return {
            place: errors(others[place], plain[place]).among_neighbours()
            for place, one in enumerate(expected)
            if one.gradient
        }

    def with_integers(self, case: Case, indices: Sequence[int], ways: Sequence[Way] = WAYS) -> Case:
        """The case with new values in as many of these arguments as the reference accepts."""

        def tried(chosen: Sequence[tuple[int, Way]]) -> Case | None:
            chosen = [(at, "unordered" if way == "drawn" and at in self.traits.targets else way) for at, way in chosen]
            varied = replace(case, integers=tuple(chosen))
            self._stage.fill(varied)
            if self._stage.unchanged & dict(chosen).keys():
                return None
            try:
                self.expected(varied)
            except Broken:
                return None
            return varied

        if case not in self._varied:
            found = tried([(index, ways[0]) for index in indices])
            for group in [] if found else self._groups(indices):
                others = found.integers if found else ()
                attempts = (tried([*others, *((index, way) for index in group)]) for way in ways)
                found = next(filter(None, attempts), found)
            self._varied[case] = found or case
        return self._varied[case]

    def _groups(self, indices: Sequence[int]) -> list[list[int]]:
        """Each input alone. Weights may be hundreds, so those that play one part in different layers go together."""
        groups: dict[str, list[int]] = {}
        for index in indices:
            groups.setdefault(self._stage.signature.slots[index].name.rpartition(".")[2], []).append(index)
        return list(groups.values())

    def _leaning(self, side: int, theirs: Sequence[Tensor] = ()) -> Leaning:
        traits, task = self.traits, self._stage.task
        step = (bool(task.gradients), bool(task.autocast))
        return Leaning(side, FLOORS[self._precision], traits.selections, theirs, traits.autograd, *step)

    def _compute(self, case: Case, leaning: Leaning | None) -> list[Tensor]:
        stage = self._stage
        stage.fill(case)
        stage.make_room(self._truth.need_bytes(shadowed=leaning is not None))
        on_host = not (stage.task.gradients and stage.is_shared())  # that would keep the others waiting for minutes
        bounds = Bounds(strict=bool(case.integers)) if case.integers or self.traits.indexes else None
        seed = seeds.first_seed(stage.device, seeds.start_of(stage.task, case))
        try:
            with stage.phase("truth"), blame(f"{stage.task.name}: the reference in float64"):
                values = self._truth(stage.reference, stage.arguments, stage.device, leaning, bounds, on_host, seed)
        except TaskError as error:
            if isinstance(error.__cause__, torch.OutOfMemoryError):
                raise error.__cause__ from None
            raise Broken(str(error)) from None
        if [value.shape for value in values] != self._shapes:
            raise Broken("the shape of the output depends on the values of the inputs")
        return stage.with_columns(values)

    def _expect(self, case: Case, place: int, values: Tensor) -> Expected:
        slot = self._slots[place]
        dtype = slot.torch_dtype
        exact = dtype.is_floating_point and dtype.itemsize == 1
        expected = replace(Expected.of(slot.name, values, dtype), exact=exact, cast=self._typed)
        if is_gradient(slot):
            return replace(expected, gradient=True)
        return expected.without_fills() if self._has_fills or case.draw is None else expected

    def _bands(self, case: Case, outputs: Sequence[Tensor], thorough: bool) -> list[Band]:
        """Indices that are returned are checked and then followed. Any other jump is leaned on from both sides."""
        known = self._known[case]
        centre, theirs = [one.values for one in known.expected], outputs[:0]
        if self.traits.selections and not all(inexact(output.dtype) for output in outputs):
            following = self._leaning(0, outputs)
            values = self._try(case, following)
            if values and following.followed:
                centre, theirs = values, outputs
                if not following.unsettled:
                    return [(value, value) for value in centre]
        bands, spread = self._lean(case, centre, theirs, _SIDES if thorough else _SIDES[:2])
        for place, one in enumerate(known.expected):
            if not one.cancelled and _is_open(bands[place], one):
                if case != self.own:
                    raise Broken(f"near ties decide most of {one.name}")
                # No band would tell anything, so all ties must go as in torch, or else all to the first.
                whole = (self._try(case, self._leaning(FIRST_WINS, theirs)) if thorough else []) or centre
                bands[place] = (whole[place], whole[place])
                spread.pop(place, None)
        self.spread[case] = spread
        if not theirs:
            known.bands[thorough] = bands
        return bands

    def _lean(
        self, case: Case, centre: list[Tensor], theirs: Sequence[Tensor], sides: Sequence[int]
    ) -> tuple[list[Band], dict[int, Errors]]:
        """A band holds an element that depends on one near tie. One that sums over several can lie outside it, so
        their effect is allowed as noise too."""
        bands, spread = [(value, value) for value in centre], dict[int, Errors]()
        for side in sides:
            leaning = self._leaning(side, theirs)
            values = self._try(case, leaning)
            if leaning.free and case.exact:
                raise Broken("its ties may go too many ways")
            if values and not leaning.unsettled and not self.traits.selections:
                self._has_near_ties = False  # it only rounds or compares its arguments
                break
            for place, value in enumerate(values):
                if not (moved := share_unlike(value, centre[place])):
                    continue
                bands[place] = _stretched(bands[place], value)
                summed = abs(side) == 1 and moved > 1.5 * leaning.flipped > 0
                if summed and value.is_floating_point() and self._slots[place].torch_dtype.itemsize > 1:
                    found, scale = errors(value, centre[place]), min(1.0, _FLIPPED / leaning.flipped) ** 0.5
                    found = Errors(found.rms * scale, found.worst * scale)
                    spread[place] = found.plus(spread[place]) if place in spread else found
            if side == -1 and (not leaning.free or all(low is high for low, high in bands)):
                break
        return bands, spread

    def _try(self, case: Case, leaning: Leaning) -> list[Tensor]:
        """Nothing, if a leaning takes an index out of range or changes a shape."""
        try:
            return self._compute(case, leaning)
        except Broken:
            return []


def _with_cancelled(expected: list[Expected]) -> list[Expected]:
    largest = max((one.size.total_rms for one in expected if one.gradient), default=0.0)
    return [
        replace(one, cancelled=largest) if one.gradient and one.size.total_rms < _CANCELLED * largest else one
        for one in expected
    ]


def _has_nan(expected: Sequence[Expected]) -> bool:
    return any(one.size.mismatches and bool(one.values.isnan().any()) for one in expected)


def _agree(second: Expected, plain: Tensor) -> bool:
    if second.exact or not inexact(second.dtype):
        return False
    ulp = max(FLOORS["match"], torch.finfo(second.dtype).eps)
    return passes(errors(plain, second.values), Errors(second.size.rms * ulp, second.size.worst * 2 * ulp))


def _stretched(band: Band, value: Tensor) -> Band:
    low, high, real = (as_real(each) for each in (*band, value))
    low, high = torch.where(real < low, real, low), torch.where(real > high, real, high)
    return (torch.view_as_complex(low), torch.view_as_complex(high)) if value.is_complex() else (low, high)


def _is_open(band: Band, expected: Expected) -> bool:
    low, high = band
    return share_unlike(low, high) > _OPEN and errors(low, high).total_rms > _OPEN * expected.size.total_rms
