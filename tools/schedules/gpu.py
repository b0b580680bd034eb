"""The GPU schedule: fuse, pack, then tile each nest."""

import re
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from hotloop.tools.codegen.triton.kernel import TritonWriter
from hotloop.tools.ir.boxes import stackable
from hotloop.tools.ir.contraction import Contraction
from hotloop.tools.ir.nest import Illegal, Nest, fresh
from hotloop.tools.ir.ordering import orderings
from hotloop.tools.ir.passes import in_backward
from hotloop.tools.ir.program import Program, Step
from hotloop.tools.ir.recurrence import recurs
from hotloop.tools.moves import (
    Accumulate,
    Chain,
    Distribute,
    Factor,
    Fission,
    Fuse,
    Library,
    Narrow,
    Pick,
    Recompute,
    Skip,
)
from hotloop.tools.moves.fusion import producer_of
from hotloop.tools.schedules import (
    backward,
    chain_gradients,
    chain_tiling,
    chains,
    columns,
    decoding,
    experts,
    gradient_tiling,
    hardware,
    library_products,
    losses,
    networks,
    one_pass,
    ordering,
    packing,
    quantised,
    quantised_tiling,
    recurrences,
    runs,
    saving,
    scatters,
    short_chains,
    statistics,
    streaming,
    tap_sums,
    tensor_core,
    training,
    vectors,
)
from hotloop.tools.schedules.bands import Tiling, tile
from hotloop.tools.schedules.chain_tiling import Chaining
from hotloop.tools.schedules.fusing import (
    drop_copies,
    fuse_forward,
    fuse_siblings,
    inline_cheap,
    join,
    make_online,
    splice_shuffles,
)
from hotloop.tools.schedules.layouts import keep_channels_last, split_biases, start_channels_last
from hotloop.tools.schedules.script import Knobs, Script
from hotloop.tools.schedules.streaming import Streaming
from hotloop.tools.schedules.tensor_core import TILE_KNOBS, Gemm, product_of, shape_of
from hotloop.tools.schedules.windows import has_window, jam_windows, tap_sum
from hotloop.tools.target import Target

_LAUNCH = 4  # steps of a small nest's loop that take as long


def schedule(script: Script, target: Target, knobs: Knobs) -> Script:
    """A product's own knob is `shared`, `library`, or the values of TILE_KNOBS, as in 128x256x64x3x8x0x1."""
    return _Scheduler(script.program, target, knobs).run(script)


def settings(kind: Any, knobs: Knobs) -> Any:
    return kind(**{field.name: knobs[field.name] for field in fields(kind) if field.name in knobs})


def _tile_knobs(choice: str) -> Knobs:
    if choice == "shared":
        return {}
    if not re.fullmatch(r"([1-9]\d*x){5}[01]x[1-9]\d*", choice):
        raise Illegal(f"a product's knob is shared, library or a tile such as 128x256x64x3x8x0x1, not {choice}")
    return dict(zip(TILE_KNOBS, map(int, choice.split("x")), strict=True))


class _Scheduler:
    def __init__(self, program: Program, target: Target, knobs: Knobs) -> None:
        self.target = target
        products = tensor_core.products_by_knob(program)
        own = {shape_of(parts): str(knobs[knob]) for knob, parts in products.items() if knob in knobs}
        self.called = {shape for shape, choice in own.items() if choice == "library"}
        if knobs.get("products") == "library":
            chained = set(map(shape_of, chain_gradients.members(program, chains.pairs(program))))
            self.called |= set(map(shape_of, products.values())) - chained
        self.tiles = {shape: _tile_knobs(choice) for shape, choice in own.items() if shape not in self.called}
        for parts in products.values() if knobs.get("fit") else ():
            if (fitted := networks.fitted(program, parts, target, knobs)) is None:
                self.called.add(shape_of(parts))
            self.tiles[shape_of(parts)] = fitted or {}
        self.streaming: Streaming = settings(Streaming, knobs)
        self.chaining: Chaining = settings(Chaining, knobs)
        self.scanning: recurrences.Scanning = settings(recurrences.Scanning, knobs)
        self.sorting: ordering.Sorting = settings(ordering.Sorting, knobs)
        self.decoding: decoding.Decoding = settings(decoding.Decoding, knobs)
        self.decoded: set[str] = set()  # the scores of chains with few rows
        self.merges: set[str] = set()  # and what the parts of their keys are merged into
        self.unpacking: quantised_tiling.Unpacking = settings(quantised_tiling.Unpacking, knobs)
        self.unpacked: dict[str, quantised_tiling.Unpacked] = {}
        self.summing: runs.Summing = settings(runs.Summing, knobs)
        self.by_row = {each.form.stmt.name for each in experts.selections(program)}  # products that are not grouped
        self.knobs = knobs

    def run(self, script: Script) -> Script:
        script = backward.without_repeats(scatters.in_runs(script) if self.knobs.get("runs") else script)
        script = ordering.prepared(script if script.program.cotangents else networks.embedded(script), self.sorting)
        if self.knobs.get("attention") == "library":
            script = narrowed(script) if script.program.cotangents and self.knobs.get("narrow") else script
            for _, second in chains.pairs(script.program):
                script = chain_gradients.called(script, second.stmt.name, self.target) or script
        if self.decoding.decode:
            script, self.decoded = decoding.chained(script, decoding.pairs(script.program))
        script, self.unpacked = quantised.prepared(script, self.target, self.unpacking)
        script = self.call_libraries(script)
        if self.knobs.get("narrow"):
            script = self.adapted(narrowed(script))
        if self.knobs.get("chain"):
            script = chain_gradients.chained(script, chains.pairs(script.program), self.chaining, self.target)
        script = tap_sums.saving_less(script, self.knobs)
        script = losses.chunked(saving.choose_saved(script, self.knobs), self.knobs)
        script = backward.prepare(script, advance=True)
        if self.knobs.get("bare") == "library":
            fused = self.fused(script)
            for at in fused.labels if self.knobs.get("pair") == 3 else ():
                fused = self.pair(fused, at)
            script = library_products.called(script, fused.program)
        return self.all_tiled(self.fused(script))

    def fused(self, script: Script) -> Script:
        script = split_biases(training.without_copies(drop_copies(script)))
        script = keep_channels_last(start_channels_last(script) if self.knobs.get("channels_last") else script)
        script = recurrences.prepared(tap_sums.laid_out_as_images(script))
        script = make_online(splice_shuffles(_picked(self.accumulate(script)), self.reads_once))
        if self.knobs.get("one_pass"):
            script = one_pass.hoisted(script, self.accept)
        script = backward.join_norms(script, self.accept_sibling)
        script = packing.prepared(script, self.accept) if self.knobs.get("unzip") else script
        if self.knobs.get("algebra"):
            return _skip_masked(fuse_forward(_push_sums(script), self.accept))
        return fuse_forward(script, self.accept)

    def all_tiled(self, script: Script) -> Script:
        for at in script.labels:
            nest = script.nest(at)
            if not (chain_tiling.shape(nest) or short_chains.backward_of(nest) or self.unpacks(nest)):
                script = self.pack(self.pair(script, at), at)
        if self.knobs.get("recompute"):
            script = self.recompute(script)
        script = backward.share_passes(inline_cheap(script, self.reads_seldom), self.accept_sibling)
        script = jam_windows(fuse_siblings(script, self.accept_sibling), self.target, self.streaming.jam)
        if not script.program.cotangents:
            return self.tile_each(script, lambda program, nest: all(loop.kind == "serial" for loop in nest.loops))
        # Small nests wait, since those that end sums may share a launch with one that is not there yet.
        script = self.tile_each(script, lambda program, nest: not backward.is_small(program, nest))
        for wanted in (self.leaves_shares, lambda program, nest: backward.is_untiled(nest)):
            script = self.tile_each(backward.share_launches(script, self.accept_launch), wanted)
        return script

    def leaves_shares(self, program: Program, nest: Nest) -> bool:
        """Whether tiling it will split a reduction."""
        bands = self.plan(program, nest).bands if backward.is_untiled(nest) else ()
        return any(band.outer == "grid" and not {*band.axes} <= {*nest.parallel} for band in bands)

    def tile_each(self, script: Script, wanted: Callable[[Program, Nest], bool]) -> Script:
        position = 0
        while position < len(script.program.steps):
            nest = script.program.steps[position]
            if isinstance(nest, Nest) and wanted(script.program, nest):
                # Packing and split reductions make new nests, which may take in their followers.
                if fused := self.with_follower(script, nest):
                    script = fused
                    continue
                script = training.with_stored_values(script, nest)
                script, position = self.tiled(script, script.program.steps[position], position)
            position += 1
        return script

    def tiled(self, script: Script, nest: Nest, position: int) -> tuple[Script, int]:
        """With the nest's place, which is later if it has gained nests before it."""
        at = script.program.label(nest)
        if orderings(nest):
            return ordering.tiled(script, at, self.target, self.sorting), position
        chaining = Chaining() if nest.writes & self.decoded else self.chaining
        fitted: Knobs = {}
        if chained := _chain_of(script.program, nest):
            script = chain_tiling.tiled(script, at, chained, self.plan(script.program, nest), chaining)
            position = script.program.position(script.nest(at))
            script = self.merged(script, at) if script.nest(at).writes != nest.writes else script
        elif taps := tap_sum(script.program, nest):
            script = tap_sums.tiled(script, at, taps, self.target, self.streaming, int(self.knobs.get("tap_stages", 1)))
        else:
            tiling = self.plan(script.program, nest)
            script, fitted = tile(script, at, tiling), {"parts": tiling.parts} if tiling.parts else {}
        is_chain = chained or short_chains.backward_of(nest)
        own: Knobs = {"tma": chaining.chain_tma, "resident": 0, "parts": 1} if is_chain else {}
        if not is_chain and (parts := product_of(nest)):
            own = {**self.tiles.get(shape_of(parts), {}), **fitted}
        if self.unpacked.pop(nest.stmts[0].name, None):  # the name passes to the nest that adds a split sum's parts
            own = {"tma": self.unpacking.unpack_tma, "resident": 0, "parts": 1}
        return hardware.use(script, position, self.target, settings(hardware.Choices, {**self.knobs, **own})), position

    def merged(self, script: Script, at: str) -> Script:
        """For a chain whose keys have been split."""
        if script.nest(at).writes.isdisjoint(self.decoded):
            return script
        script, merges = decoding.with_one_maximum(script, at)
        self.merges |= merges
        return decoding.merged(script, merges, self.accept)

    def unpacks(self, nest: Nest) -> bool:
        return not nest.writes.isdisjoint(self.unpacked)

    def reads_once(self, nest: Nest) -> bool:
        multiplies = product_of(nest) or self.unpacks(nest) or nest.writes & self.by_row
        return not (multiplies or has_window(nest) or runs.has_runs(nest))

    def reads_seldom(self, nest: Nest) -> bool:
        """Also a narrow product that converts its operands in registers anyway."""
        if not (parts := product_of(nest)) or (gemm := self.gemm(parts)).packs:
            return self.reads_once(nest)
        return not parts.taps and nest.volume(parts.columns) <= 2 * gemm.block_n

    def gemm(self, parts: Contraction) -> Gemm:
        return settings(Gemm, {**self.knobs, **self.tiles.get(shape_of(parts), {})})

    def call_libraries(self, script: Script) -> Script:
        for at in script.labels if self.called else ():
            if (parts := product_of(script.nest(at))) and shape_of(parts) in self.called:
                script = script.attempt(Library(at)) or script
        return script

    def accumulate(self, script: Script) -> Script:
        """A library adds a residual to its product where that saves a kernel."""
        for at in script.labels:
            if any(isinstance(step, Nest) for step in script.program.readers([at])):
                continue
            if not (moved := script.attempt(Accumulate(at))):
                continue
            if isinstance(moved.program.writers([at])[0], Nest):  # a longer sum, which has to go whole
                script = library_products.summed(moved, at) or script
                continue
            copies = [fresh(f"{name}_copy", script.program.buffers) for name in script.nest(at).reads]
            if all(self.with_follower(moved, copy) for copy in moved.program.writers(copies)):
                script = moved
        return script

    def pair(self, script: Script, at: str) -> Script:
        """Two products of one operand that meet in an epilogue take one kernel, and neither result is stored."""
        both = (script.nest(at), producer_of(script.program, script.nest(at)))
        wanted = self.knobs.get("pair", 1) and all(isinstance(each, Nest) and product_of(each) for each in both)
        fused = script.attempt(Fuse(at)) if wanted else None
        parts = fused and product_of(fused.nest(at))
        paired = fused and parts and len(tensor_core.twins(fused.program, parts)) == 2
        if fused and paired and self.knobs.get("pair") == 3:
            paired = self.target.gpu.tma and bool(stackable(fused.program, fused.nest(at)))
        return fused if fused and paired and self.runs_well(fused, at) else script

    def adapted(self, script: Script) -> Script:
        """A short product that meets a long one runs in its epilogue. Among images, the other may be short too."""
        long = 0 if "widening" in self.knobs else 256
        for at in script.labels:
            program, nest = script.program, script.nest(at)
            made = (product_of(step) for step in program.writers(nest.reads - nest.writes) if isinstance(step, Nest))
            both = sorted(filter(None, made), key=lambda parts: parts.nest.volume(parts.depth))
            if len(both) == 2 and not nest.stmts[0].reducer and tensor_core.is_short(program, both[0]):
                fused = script.attempt(*(Chain(at, parts.stmt.name) for parts in both))
                plain = not both[1].taps and len(both[1].depth) == 1 and both[1].nest.volume(both[1].depth) > long
                script = fused if fused and plain and self.runs_well(fused, at) else script
        return script

    def pack(self, script: Script, at: str) -> Script:
        parts = product_of(script.nest(at))
        if not parts or not (move := tensor_core.packing(script.program, parts, self.gemm(parts))):
            return script
        script = script.then(move)
        if tensor_core.splits_depth(parts, self.target) > 1:
            return script.attempt(Fission(at)) or script
        return script

    def recompute(self, script: Script) -> Script:
        """A norm after a cheap contraction runs it twice, once for the statistics, and never stores its result."""
        for at in script.labels:
            for tensor in _second_passes(script.program, script.nest(at)):
                copied = script.attempt(Recompute(at, tensor))
                if copied and (fused := copied.attempt(Fuse(at))) and self.accept(copied, fused, at):
                    script = fused
                    break
        return script

    def plan(self, program: Program, nest: Nest) -> Tiling:
        if recurs(nest):
            return recurrences.plan(program, nest, self.scanning)
        if orderings(nest):
            return ordering.plan(program, nest, self.target, self.sorting)
        if nest.writes & self.merges:
            return decoding.merge_plan(nest, self.merges)
        if self.unpacks(nest):
            return quantised_tiling.plan(program, nest, self.unpacked, self.target, self.unpacking)
        if whole := short_chains.backward_of(nest):
            return short_chains.plan(program, nest, whole, self.target, self.chaining.dq_stages)
        if found := _chain_of(program, nest):
            if nest.writes & self.decoded or not found.rows:
                return decoding.plan(program, nest, found, self.target, self.decoding)
            planner = gradient_tiling if in_backward(program, nest) else chain_tiling
            return planner.plan(program, nest, found, self.target, self.chaining)
        if parts := product_of(nest):
            return tensor_core.plan(program, parts, self.target, self.gemm(parts))
        if tiling := scatters.plan(program, nest, self.target, self.summing):
            return tiling
        if self.knobs.get("fit") and (tiling := statistics.merging(nest, self.target)):
            return tiling
        if runs.sums_runs(program, nest):
            return runs.plan(program, nest, self.target, self.summing)
        if program.cotangents and (tiling := columns.broadcasting(program, nest, self.streaming)):
            return tiling
        if in_backward(program, nest):
            return columns.plan(program, nest, self.target, settings(columns.Walking, self.knobs), self.streaming)
        return streaming.plan(program, nest, self.target, self.streaming)

    def with_follower(self, script: Script, nest: Step) -> Script | None:
        program = script.program
        for later in program.readers(nest.writes, program.position(nest) + 1):
            if isinstance(later, Nest) and producer_of(program, later) is nest and not product_of(later):
                at = program.label(later)
                if (fused := join(script, at)) and self.accept(script, fused, at):
                    return fused
        return None

    def accept(self, before: Script, after: Script, at: str) -> bool:
        """Whether a nest does well to join the one before it."""
        consumer, nest = before.nest(at), after.nest(at)
        if orderings(nest):
            return self.runs_well(after, at)
        summing_runs = runs.sums_runs(after.program, nest)
        if product_of(consumer) or consumer.writes & self.decoded:
            return False
        if nest.conditional and not (summing_runs or chain_tiling.shape(nest)):
            return False
        reduces = any(stmt.reducer for stmt in consumer.stmts)
        if reduces and not self.knobs.get("fuse_reductions", 1) and product_of(nest):
            return False
        if consumer.stmts[0].reducer == "moments" and (parts := product_of(nest)) and not self.gemm(parts).moments:
            return False
        producer = producer_of(before.program, consumer)
        thin = isinstance(producer, Nest) and vectors.is_matrix_vector(producer) and vectors.is_matrix_vector(consumer)
        if thin and nest.volume(nest.parallel) < 4 and chain_tiling.shape(nest):
            return False  # one program would read both matrices
        if isinstance(producer, Nest) and losses.stays_apart(producer, consumer, self.knobs):
            return False
        if reduces and isinstance(producer, Nest) and training.sums_later(before.program, producer, consumer):
            return False
        resident = reduces and self.knobs.get("resident") and self.knobs.get("narrow")
        if resident and isinstance(producer, Nest) and tensor_core.is_for_a_norm(before.program, producer, consumer):
            return False
        return self.runs_well(after, at)

    def accept_sibling(self, before: Script, after: Script, at: str) -> bool:
        return not product_of(after.nest(at)) and self.accept(before, after, at)

    def accept_launch(self, before: Script, after: Script, at: str) -> bool:
        """Small nests wait for one load after another, so a tile that suits only one of them costs the other."""
        if losses.in_chunks(self.knobs) or not self.accept_sibling(before, after, at):
            return False  # to wait for another would keep a chunk alive
        nest = after.nest(at)
        parts = (each for each in before.program.writers(nest.writes) if isinstance(each, Nest))
        apart = sum(self.plan(before.program, x).steps(x) + _LAUNCH for x in parts if backward.is_untiled(x))
        return self.plan(after.program, nest).steps(nest) + _LAUNCH <= apart

    def runs_well(self, after: Script, at: str) -> bool:
        """Whether a nest can be tiled well, and with `try_fusions` also written as Triton, which is slow to learn."""
        nest = after.nest(at)
        if taps := tap_sum(after.program, nest):
            return taps.fits
        try:
            tiling = self.plan(after.program, nest)
            if tiling.efficient and self.knobs.get("try_fusions"):
                tiled = tile(after, after.program.label(nest), tiling).program
                TritonWriter(tiled, tiled.steps[after.program.position(nest)]).statements()
        except Illegal:
            return False
        return tiling.efficient


def _chain_of(program: Program, nest: Nest) -> chain_tiling.Shape | None:
    """Only a backward has chains with no second product. Elsewhere those are products that share an epilogue."""
    found = chain_tiling.shape(nest)
    return found if found and (found.seconds or in_backward(program, nest)) else None


def narrowed(script: Script) -> Script:
    for at in script.labels:
        if product_of(script.nest(at)) or training.sums_heads(script.program, script.nest(at)):
            script = script.attempt(Narrow(at)) or script
    return script


def _picked(script: Script) -> Script:
    """A loss needs one logit of each row, so only the row's statistics have to leave the product's kernel."""
    for at in script.labels:
        program, nest = script.program, script.nest(at)
        for move in Pick.proposals(program, nest):
            source = next(iter(program.writers([move.tensor])), None)
            if (
                isinstance(source, Nest)
                and product_of(source)
                and not (program.cotangents and _is_stored_anyway(program, move.tensor))
                and 64 * nest.points <= program.buffers[move.tensor].numel
            ):
                script = script.attempt(move) or script
    return script


def _is_stored_anyway(program: Program, tensor: str) -> bool:
    readers = (step for step in program.readers([tensor]) if isinstance(step, Nest))
    return any(nest.points >= program.buffers[tensor].numel and not nest.stmts[0].reducer for nest in readers)


def _second_passes(program: Program, nest: Nest) -> list[str]:
    """The tensors that a nest reads back whole from a contraction's epilogue, which has also reduced them."""
    nests = (step for step in program.writers(nest.reads) if isinstance(step, Nest) and step is not nest)
    sources = [other for other in nests if len(other.writes & nest.reads) > 1]
    sources = [other for other in sources if not (program.cotangents and chain_tiling.shape(other))]
    found = [stmt for other in sources if product_of(other) for stmt in other.stmts if stmt.name in nest.reads]
    return [stmt.name for stmt in found if not (stmt.reducer or stmt.name in program.outputs)]


def _push_sums(script: Script) -> Script:
    """Pushes sums, means and average pools through the contractions that feed them."""
    for at in script.labels:
        if script.program.find(at)[1].reducer != "sum":
            continue
        if not (pushed := script.attempt(Fuse(at), Distribute(at))):
            continue
        product = fresh(f"{script.program.find(at)[1].name}_dot", script.program.buffers)
        nest, distributed = pushed.nest(product), pushed
        for loop in nest.ordered(nest.carried(nest.stmts[0])):
            pushed = pushed.attempt(Factor(product, loop)) or pushed
        if pushed is not distributed:
            script = pushed
    return script


def _skip_masked(script: Script) -> Script:
    for at in script.labels:
        if product_of(script.nest(at)):
            script = script.attempt(Skip(at)) or script
    return script


def algebra_applies(program: Program) -> bool:
    start = Script(program)
    products = [nest for nest in program.nests if product_of(nest)]
    pairs = ((first, then) for first in products for then in program.readers(first.writes) if isinstance(then, Nest))
    masked = (start.attempt(Fuse(program.label(then)), Skip(program.label(first))) for first, then in pairs)
    return _push_sums(start) is not start or any(masked)
