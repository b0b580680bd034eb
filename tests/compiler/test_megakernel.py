import itertools
import random
import re
from dataclasses import replace
from functools import cache
from xml.etree import ElementTree

import pytest
import torch
from programs import draw, lowered, triton_mismatch
from torch.testing import assert_close

from hotloop.evals.megakernel import llama, variants
from hotloop.evals.megakernel.bench import ModuleBench
from hotloop.tools import compiler, megakernel
from hotloop.tools.codegen.triton.build import compile_kernels, resources
from hotloop.tools.ir.expr import Load, Size
from hotloop.tools.ir.index import value_at
from hotloop.tools.ir.interpret import interpret
from hotloop.tools.ir.nest import Buffer, Illegal
from hotloop.tools.ir.text import parse, show
from hotloop.tools.megakernel import timeline
from hotloop.tools.megakernel.device import MOST_POLLS
from hotloop.tools.megakernel.kernel import Repeat, by_turn, repeats
from hotloop.tools.megakernel.plan import Groups, plans
from hotloop.tools.megakernel.regions import clashes, overlaps
from hotloop.tools.megakernel.simulator import Unsafe, simulate
from hotloop.tools.moves import InPlace, Map, Persist, Split
from hotloop.tools.schedules import persistent
from hotloop.tools.schedules.script import Script
from hotloop.tools.target import H100, MI300X, detect

TWO_SMS = replace(H100, cores=2)
SMALL_TILES = {"persist": 1, "tile_kb": 2, "late_kb": 1}
MODES = [
    {"schedule": schedule, "sync": sync, "per_sm": per_sm}
    for schedule, sync, per_sm in itertools.product(("static", "tickets"), ("counters", "barriers"), (1, 3))
]


@cache
def decode_step():
    torch.manual_seed(0)
    module = llama.Model(layers=2, width=32, hidden=40, head=8, kv_heads=2, context=20, vocabulary=37).float()
    inputs = llama.get_inputs(20, 37)
    return compiler.trace(module, inputs), module, inputs


def layers(count, width, dtype="f32"):
    """The IR of x = tanh(w @ x), layer after layer."""
    lines = ["hotloop ir 1", "inputs h0 " + " ".join(f"w{n}" for n in range(count)), f"outputs h{count}"]
    lines += [f"h{n}: {dtype}[{width}]\nd{n}: f32[{width}]\nw{n}: {dtype}[{width}, {width}]" for n in range(count + 1)]
    for n in range(count):
        lines.append(f"\nnest n k; warps 4\nn:{width} k:{width}\n| d{n}[n] += h{n}[k] * w{n}[n, k]")
        lines.append(f"\nnest i; warps 4\ni:{width}\n| h{n + 1}[i] = tanh(d{n}[i])")
    return parse("\n".join(lines))


def chained(count=4, width=37, **knobs):
    program = persistent.schedule(layers(count, width), TWO_SMS, SMALL_TILES | knobs).program
    return program, [x / 4 for x in draw((width,), *[(width, width)] * count)]


def by_rows(text, **settings):
    """Nests of one loop `i`, in tiles of four, as one kernel of three programs."""
    script = Script(parse(text))
    for at in script.labels:
        script = script.then(Split(at, "i", 4), Map(at, "i.o", "grid"), Map(at, "i.i", "lane"))
    return script.then(Persist(script.labels[0], script.labels[-1], sms=3, **settings)).program


# The second nest overwrites what the first reads, and reads nothing that it writes.
OVERWRITE = """hotloop ir 1
inputs x z
outputs y
x: f32[32]
z: f32[32]
y: f32[32]

nest i; warps 4
i:32
| y[i] = x[31 - i] * 2.0

nest i; warps 4
i:32
| x[i] = z[i]
"""


def changed(plan, place, **fields):
    stages = list(plan.stages)
    stages[place] = replace(stages[place], **fields)
    return replace(plan, stages=tuple(stages))


def is_unsafe(plan, why, seeds=range(8)):
    try:
        for seed in seeds:
            simulate(plan, seed)
    except Unsafe as fault:
        return re.match(why, str(fault))
    return False


def test_a_decode_step_is_one_kernel_and_right(interpreter):
    trace, module, inputs = decode_step()
    built = compiler.build(trace, TWO_SMS, SMALL_TILES)
    (plan,) = plans(parse(built.ir))
    assert not built.fallback_ops
    assert len(plan.stages) == len(plan.program.steps) == 2 * 9 + 1
    assert triton_mismatch(interpreter, built, module, inputs) is None
    assert compiler.rebuild(trace, TWO_SMS, built.recipe) == built
    assert show(parse(built.ir)) == built.ir


@pytest.mark.parametrize(
    "knobs", [{}, {"schedule": "tickets"}, {"sync": "barriers", "weights": "late"}, {"span": 3}], ids=str
)
def test_a_ragged_chain_is_right(knobs, interpreter):
    program, inputs = chained(**knobs)
    assert_close(interpreter.run(megakernel.generate(program).source, inputs), interpret(layers(4, 37), inputs))


def test_the_baseline_of_the_same_tiles_is_right(interpreter):
    variant, inputs = variants.build(show(layers(4, 37)), TWO_SMS, False, SMALL_TILES), chained()[1]
    assert dict(variant.facts)["launches"] == 1
    assert variant.apart.count("num_warps") == 4
    assert_close(interpreter.run(variant.apart, inputs), interpret(layers(4, 37), inputs))


def test_tensor_core_tiles_are_tasks_too(interpreter):
    program, inputs = lowered(lambda x, a, b: ((x @ a).relu() @ b).softmax(1), (9, 20), (20, 40), (40, 18))
    source = megakernel.generate(persistent.schedule(program, TWO_SMS, SMALL_TILES).program).source
    assert ("tl.dot" in source, source.count("num_warps")) == (True, 1)
    assert_close(interpreter.run(source, inputs), interpret(program, inputs), rtol=1e-4, atol=1e-5)


def test_a_write_waits_for_earlier_reads(interpreter):
    x, z = draw((32,), (32,))
    old = x.clone()
    (y,) = interpreter.run(megakernel.generate(by_rows(OVERWRITE)).source, [x, z])
    assert_close((y, x), (old.flip(0) * 2, z))
    (plan,) = plans(by_rows(OVERWRITE))
    assert is_unsafe(changed(plan, 1, waits=()), "race: tile . of x")


def test_a_load_waits_for_the_count_that_masks_it(interpreter):
    bags = """hotloop ir 1
inputs x starts
outputs y
x: f32[64]
starts: i64[16]
count: i64[16]
y: f32[16]

nest i; warps 4
i:16
| count[i] = starts[15 - i] % 4

nest i k; warps 4
i:16 k:4
| y[i] += x[int32(starts[i] + k)] when k < count[15 - i]
"""
    inputs, program = draw((64,), torch.arange(16) * 3), Script(by_rows(bags)).then(Map("y", "k", "lane")).program
    source = megakernel.generate(program).source
    assert source.rindex("wait_for(") < source.index("tl.load(count")
    assert_close(interpreter.run(source, inputs), interpret(parse(bags), inputs))


def test_generated_code_without_its_waits_goes_wrong_in_the_interpreter(interpreter):
    program, inputs = chained()
    source = re.sub(r"\n +wait_for\(.*", "", megakernel.generate(program).source)
    assert interpreter.run(source, inputs)[0].isnan().any()


def test_a_wait_that_cannot_end_gives_up_and_raises(interpreter):
    source = megakernel.generate(by_rows(OVERWRITE)).source.replace('1, sem="release"', '0, sem="release"')
    with pytest.raises(AssertionError, match="gave up waiting"):
        interpreter.run(source.replace(str(MOST_POLLS), "8").replace("% 1024", "% 4"), draw((32,), (32,)))


@cache
def tiled_decode_step():
    return persistent.schedule(decode_step()[0].lowered.program, TWO_SMS, {"tile_kb": 1, "late_kb": 1}).program


def decode_plan(**settings):
    program = tiled_decode_step()
    steps = tuple(replace(nest, persist=replace(nest.persist, **settings)) for nest in program.nests)
    return next(plans(replace(program, steps=steps)))


@pytest.mark.parametrize("mode", MODES, ids=lambda mode: " ".join(map(str, mode.values())))
def test_no_interleaving_deadlocks_or_races(mode):
    plan = decode_plan(**mode)
    assert not is_unsafe(plan, "", range(10))


def test_the_simulator_catches_each_dropped_dependency():
    plan = decode_plan(sms=32)  # among few programs, one may already have waited for a neighbouring nest
    for place, stage in enumerate(plan.stages):
        for wait in stage.waits:
            waits = tuple(replace(each, target=0) if each is wait else each for each in stage.waits)
            assert is_unsafe(changed(plan, place, waits=waits), "race", range(100)), (place, wait)


def test_the_simulator_catches_faulty_plans():
    (plan,) = plans(chained()[0])
    first, second, *rest = plan.stages
    (wait,) = second.waits
    assert is_unsafe(changed(plan, 1, waits=()), "race: tile . of h2 may start before tile . of h1")
    assert is_unsafe(changed(plan, 1, waits=(replace(wait, target=wait.target - 1),)), "race")
    assert is_unsafe(changed(plan, 1, early={"h1": 0}), "race")
    assert is_unsafe(changed(plan, 0, signals=()), "deadlock")
    assert is_unsafe(replace(plan, stages=(second, first, *rest)), "deadlock: tile . of h2")
    assert is_unsafe(changed(plan, 0, waits=rest[0].waits), "deadlock")  # each waits for the other


def test_only_tickets_survive_programs_that_are_not_resident():
    simulate(next(plans(chained(schedule="tickets")[0])), 0, resident=1)
    with pytest.raises(Unsafe, match="deadlock"):
        simulate(next(plans(chained(schedule="static")[0])), 0, resident=3)


def test_a_tile_waits_only_for_the_tiles_that_it_reads():
    text = OVERWRITE.replace("x[31 - i]", "x[i]").replace("x[i] = z[i]", "z[i] = y[i // 8 * 8] + y[i // 8 * 8 + 7]")
    (plan,) = plans(by_rows(text))
    (wait,) = plan.stages[1].waits
    assert (wait.groups, wait.target) == (Groups(count=4, step=2), 2)
    assert is_unsafe(changed(plan, 1, waits=(replace(wait, groups=Groups(count=4)),)), "race")
    assert next(plans(by_rows(text, sync="barriers"))).stages[1].waits[0].target == 8


def touched(nest, access, tile):
    """By enumeration."""
    for lane in range(nest.extents["i.i"]):
        if (i := tile * nest.extents["i.i"] + lane) < nest.extents["i"]:
            yield value_at(access.index[0], {"i": i})


@pytest.mark.parametrize("seed", range(30))
def test_boxes_cover_every_element_that_a_tile_touches(seed):
    chance = random.Random(seed)
    a, b, c = (chance.randint(1, 9) for _ in range(3))
    read = chance.choice(
        [f"i * {a} // {b}", f"(i + {a}) % {b} + {c}", f"{c * 4} - i // {a}", f"i // {a} * {b} - i % {c}"]
    )
    program = by_rows(OVERWRITE.replace("31 - i", read).replace("i:32", f"i:{chance.randint(9, 32)}"))
    reader, writer = program.nests
    found = overlaps(clashes(program, reader, writer, frozenset("x")))
    load, store = reader.stmts[0].loads[0], Load("x", writer.stmts[0].index)
    for ours, theirs in itertools.product(range(reader.extents["i.o"]), repeat=2):
        if set(touched(writer, store, ours)) & set(touched(reader, load, theirs)):
            assert found is None or found[ours, theirs]


def test_a_call_to_pytorch_cuts_the_kernel(interpreter):
    program, inputs = lowered(lambda x: x.cumsum(0).cumsum(1).abs().lgamma().cumsum(0).cumsum(1), (5, 6))
    labels = Script(program).labels
    with pytest.raises(Illegal, match="is a PyTorch call"):
        Persist(labels[0], labels[-1]).apply(program)
    script = persistent.schedule(program, TWO_SMS, SMALL_TILES)
    assert len(list(plans(script.program))) == 2
    assert_close(interpreter.run(megakernel.generate(script.program).source, inputs), interpret(program, inputs))


def test_too_many_tasks_are_refused():
    script = Script(parse(OVERWRITE.replace("[32]", "[200000]").replace(":32", ":200000")))
    script = script.then(Map("y", "i", "grid"), Persist("y", "x"))
    with pytest.raises(Illegal, match="use larger tiles"):
        megakernel.generate(script.program)


def test_run_time_sizes_are_refused():
    program = parse(OVERWRITE)
    buffers = dict.fromkeys(program.buffers, Buffer.dense("f32", [Size("n", 32)]))
    with pytest.raises(Illegal, match="run-time sizes"):
        Persist("y", "x").apply(replace(program, buffers=buffers))


def update(cache, rows):
    old = cache.sum(0)
    cache.masked_fill_((rows % 3 > 1)[:, None], 2.0)
    return old, cache.sum(0)


def test_masked_writes_work_in_place_unless_the_old_values_are_still_needed():
    program, inputs = lowered(update, (5, 3), torch.tensor([-1, 2, 2, 0, 1]))
    script = persistent.schedule(program, TWO_SMS, SMALL_TILES)
    assert InPlace("where") in script.moves
    ours, theirs = ([x.clone() for x in inputs] for _ in range(2))
    assert_close((interpret(script.program, ours), ours), (update(*theirs), theirs))
    first, second, *rest = program.steps
    with pytest.raises(Illegal, match="still read"):
        InPlace("new_x").apply(replace(program, steps=(second, *rest[:-1], first, rest[-1])))


def test_a_write_through_two_index_tensors_lowers():
    def write(x, rows, columns, new):
        x = x.clone()
        x[rows, :, columns] = new
        return x

    program, inputs = lowered(write, (3, 4, 5), torch.tensor([[0], [2]]), torch.tensor([1, -1, 3]), (2, 3, 4))
    assert len(program.steps) == len(list(program.nests))
    assert_close(interpret(program, inputs)[0], write(*inputs))


def test_the_strategy_is_offered_only_where_launches_dominate():
    def names(program, target=H100):
        return [strategy.name for strategy in persistent.strategies(program, target)]

    assert names(layers(8, 1024, "bf16")) == ["persist"]
    assert names(layers(8, 16384)) == names(layers(2, 1024)) == names(layers(8, 1024), MI300X) == []
    assert [each.name for each in compiler.strategies(decode_step()[0], H100, 0.0)] == [
        "streaming",
        "library",
        "persist",
    ]


def test_layers_become_a_loop():
    assert list(repeats("abcdcdcde")) == [Repeat(0, 1, 1), Repeat(1, 1, 1), Repeat(2, 2, 3), Repeat(8, 1, 1)]
    assert [by_turn(each) for each in ([5, 5], [5, 7, 9], [5, 7, 8])] == ["5", "5 + turn * 2", "pick(turn, (5, 7, 8))"]
    source = megakernel.generate(chained(12)[0]).source
    assert "for turn in range(10):" in source
    assert len(re.findall(r"def \w+_tile", source)) == 2


def test_on_hopper_weights_load_before_the_acquire_and_stores_end_before_the_release():
    program = layers(4, 4096, "bf16")
    script = persistent.schedule(program, H100, persistent.strategies(program, H100)[0].seeds[0])
    (kernel,) = compile_kernels(megakernel.generate(script.program).unit(), H100).values()
    letters = {"ld.global.v4": "L", ".acquire": "A", "bar.sync": "B", "st.global": "S", ".release": "R", "fma.rn": "F"}
    order = "".join(letters[word] for word in re.findall("|".join(map(re.escape, letters)), kernel.asm["ptx"]))
    assert len(re.findall("L{16}B*AB", order)) == order.count("A") == 2
    assert order.count("BR") == order.count("R") == 2
    assert resources(kernel) == {"registers": pytest.approx(96, abs=32), "spills": 0}
    assert kernel.metadata.launch_cooperative_grid


def test_a_timeline_has_each_task_on_its_multiprocessor(interpreter):
    program, inputs = chained(2)
    source = megakernel.generate(program, timed=True).source.replace("return (h2,)", "return (h2, marks)")
    (plan,) = plans(program)
    tasks = timeline.spans(plan, interpreter.run(source, inputs)[1])
    assert [task.sm for task in tasks] == [number % 4 for number in range(plan.tasks)]
    assert all(task.start_us < task.ready_us < task.end_us for task in tasks)
    first, second = tasks[: plan.stages[0].tiles], tasks[plan.stages[0].tiles :]
    assert max(task.ready_us for task in first) < min(task.ready_us for task in second)
    drawing = ElementTree.fromstring(timeline.draw(tasks, "a <b> & c"))
    assert sum(part.get("fill", "").endswith("40") for part in drawing) == plan.tasks
    assert {"a <b> & c", "SM 3"} <= {part.text for part in drawing}


@pytest.mark.gpu
@pytest.mark.parametrize("mode", MODES[::2], ids=str)
def test_on_a_gpu_a_decode_step_is_right_in_a_graph_on_poisoned_memory(mode, tmp_path):
    with torch.device("cuda"):
        module, inputs = llama.Model(3, 512, 1408, 64, 2, 256, 1000), llama.get_inputs(256, 1000)
    with torch.no_grad():
        bench = ModuleBench(module, inputs, compiler.trace(module, inputs), tmp_path)
        call = bench.call(bench.load(compiler.build(bench.trace, detect("cuda"), SMALL_TILES | mode).source))
        assert bench.error(call) <= 1.5 * bench.eager_error
        assert bench.wrong_launches(call, 200) == 0
