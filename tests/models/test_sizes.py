"""A whole model at sizes that vary. Each region's task, as the search gets it, stands in for its kernel."""

import math
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close
from whole_models import OWN_OPS, Stack, llama

import hotloop
from hotloop.agents.models import whole
from hotloop.agents.models.regions import _over_its_range
from hotloop.agents.search.options import Options
from hotloop.tasks import Task, TaskError
from hotloop.tasks.dims import Dim
from hotloop.tools.judge.results import Verdict
from hotloop.tools.models.applied import install
from hotloop.tools.models.check import reference, sound_regions
from hotloop.tools.models.example import Example
from hotloop.tools.models.ranges import buckets_of, model_dims
from hotloop.tools.models.sizes import SizedMatcher, with_products_split
from hotloop.tools.models.survey import survey
from hotloop.tools.models.wall_time import Timed
from hotloop.tools.partition.graphs import forward_of
from hotloop.tools.replay import recording
from hotloop.tools.replay.recording import Outcome, Plan, Probe, Remix, Winner

RANGES = {"batch": (1, 2), "seq": (1, 8)}


def sized(model, folder, *args, ranges=RANGES, backward=False, **kwargs):
    dims = model_dims(ranges, (), model.forward, args, kwargs)
    (bucket,) = buckets_of(dims)
    call = Example("model", model, args, kwargs, backward, bucket=bucket)
    found = survey(call, folder)
    tasks = {spot.key: forward_of(spot.source) for spot in found.recording.spots}
    plan = Plan(device="cpu", regions=[found.regions[key] for key in tasks], dims=dims)
    plan = Plan.model_validate_json(plan.model_dump_json())
    return call, found, SizedMatcher(plan, lambda region: with_products_split(region, tasks[region.key]))


def test_every_step_of_generate_has_the_kernels(tmp_path):
    model = llama(layers=1).eval()
    _, found, matcher = sized(model, tmp_path, input_ids=torch.arange(6)[None])
    products = [spot.key for spot in found.recording.spots if "linear" in spot.source and "attn" in spot.name]
    ids = torch.arange(5)[None]
    padded = {"input_ids": ids, "attention_mask": (ids != 0).long(), "max_new_tokens": 3, "do_sample": False}
    wanted = model.generate(**padded, output_logits=True, return_dict_in_generate=True).logits
    install(model, matcher.call)
    assert_close(model.generate(**padded, output_logits=True, return_dict_in_generate=True).logits, wanted)
    assert [matcher.calls[key] for key in products] == [3, 3]
    matcher.calls.clear()
    model(torch.arange(9)[None])
    assert not matcher.calls


class Flat(torch.nn.Module):
    """Its second region gets batch * seq rows, its third a length less one, and its last no formula."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        batch, seq, _ = x.shape
        y = self.layers[0](x.sin().view(-1, 4)).view(batch, seq, 4) / seq
        y = self.layers[1](y[:, 1:].contiguous()).view(batch, seq - 1, 2, 2).transpose(1, 2).contiguous().flatten(1)
        return self.layers[2](y.view(batch, -1, 4))[:, : seq // 2].exp()


def test_products_and_offsets_of_sizes(tmp_path):
    call, found, matcher = sized(Flat(), tmp_path, torch.randn(2, 6, 4), backward=True)
    assert [bool(spot.dims) for spot in found.recording.spots] == [False, True, True, True]
    assert ["not a product" in rest.why for rest in found.recording.rest] == [True]
    for shape, calls in [((2, 6), 4), ((2, 2), 3), ((2, 7), 3), ((1, 8), 2), ((3, 8), 0)]:  # at batch 1, no copy
        matcher.calls.clear()
        other = replace(call, args=[torch.randn(*shape, 4)])
        assert_close(other.results(matcher), other.results())
        assert matcher.calls.total() == calls, shape


def test_a_kernel_that_is_wrong_at_a_second_size_is_given_back(tmp_path):
    call, found, _ = sized(Stack(depth=1, width=32), tmp_path, torch.randn(2, 8, 32))
    regions = [found.regions[spot.key] for spot in found.recording.spots]

    def load(region):
        spoil = 1.01 if region.varying.sizes["seq"] % 2 and region.key == regions[0].key else 1
        return lambda *inputs: [y * spoil for y in reference(region)(*inputs)]

    kept, given_back = sound_regions(call, regions, "match", load)
    assert kept == regions[1:] and given_back[regions[0].key].startswith("at batch 1 and seq 3")


@pytest.mark.parametrize("ranges", [{"seq": (1, 4096), "batch": (1, 8)}, {"seq": (100, 131072), "batch": (3, 500)}])
def test_buckets_are_few_and_cover_the_range(ranges):
    buckets = buckets_of(model_dims(ranges, (), Stack().forward, [torch.empty(4, 512, 0)], {}))
    assert len(buckets) == 3 and buckets[0].sizes == {"seq": 512, "batch": 4}
    edges = sorted(edge for bucket in buckets for edge in (bucket.least - 1, bucket.most))
    assert edges[1:-1:2] == edges[2::2]
    assert [edges[0] + 1, edges[-1]] == [math.prod(ends) for ends in zip(*ranges.values(), strict=True)]
    for bucket in buckets:
        for sizes in (bucket.sizes, bucket.second(), *bucket.probes()):
            assert bucket.least <= math.prod(sizes.values()) <= bucket.most
            assert all(low <= sizes[name] <= high for name, (low, high) in bucket.ranges.items())


@pytest.mark.parametrize(
    ("terms", "cause"),
    [
        ({"dims": {"seq": (1, 4)}}, "the example's seq is 5"),
        ({"dims": {"frames": (1, 9)}}, "say which axes have the size frames"),
        ({"dims": {"seq": (1, 9)}, "axes": {"y": {1: "seq"}}}, "the example's tensors are x"),
        ({"dims": {"seq": (1, 9)}, "axes": {"x": {3: "seq"}}}, "x has no axis 3"),
        ({"dims": {"seq": (1, 9)}, "axes": {"x": {2: "seq"}}}, "the example call at seq"),
        ({"dims": {"seq": (1, 9)}, "decode": True}, "leave out `dims`"),
    ],
)
def test_bad_sizes_are_named(terms, cause, tmp_path):
    with pytest.raises(TaskError, match=cause):
        hotloop.optimize(Stack(depth=1), kwargs={"x": torch.randn(2, 5, 8)}, out=tmp_path, **terms)


def test_the_buckets_make_one_plan_and_one_may_fail(tmp_path, monkeypatch):
    def remix(folder, options, **terms):
        spots = recording.load(folder).spots
        if spots[0].dims[0].low > 64:
            raise torch.OutOfMemoryError("no room")
        won = {
            "kind": "region",
            "share": 0.5,
            "status": "improved",
            "winner": Winner(origin="inductor", kernel=OWN_OPS),
        }
        outcomes = [Outcome(key=spot.key, name=spot.name, **won) for spot in spots]
        return Remix(hardware="", precision="match", terms="", outcomes=outcomes)

    def race(call, entrants, *more):
        return {name: Timed([2.0 if name == "eager" else 1.0] * 14, None) for name in entrants}

    monkeypatch.setattr(whole.program, "remix", remix)
    monkeypatch.setattr(whole, "race_models", race)
    model, terms = torch.nn.Sequential(torch.nn.GELU()), {"compile_baseline": False, "critic": "off", "out": tmp_path}
    result = hotloop.optimize(model, [torch.randn(20, 4)], kwargs={}, dims={"batch": (1, 512)}, **terms)
    assert [(*row.ranges["batch"], row.strategy) for row in result.buckets] == [
        (1, 8, "1 region"),
        (9, 64, "1 region"),
        (65, 512, None),
    ]
    assert "too large for the device" in result.buckets[2].reason
    calls = hotloop.apply(model, tmp_path).forward.around.__self__.calls
    for rows in (1, 8, 9, 64, 65):
        assert_close(model(x := torch.randn(rows, 4)), torch.nn.functional.gelu(x))
    assert [*calls.values()] == [2, 2]


@pytest.mark.parametrize(
    ("verdicts", "up_to", "cause"),
    [
        ({}, None, ""),
        ({16: "error"}, 8, ""),
        ({16: "wrong"}, None, "fails at seq 16"),
        ({1: "error"}, None, "fails at seq 1"),
        ({1: 90.0}, None, "0.61x eager"),
    ],
)
def test_a_winner_is_judged_over_its_range(verdicts, up_to, cause):
    def open_trial(task, *terms, **more):
        found = verdicts.get(task.dims[0].size, 5.0)
        timed = isinstance(found, float)
        verdict = Verdict(outcome="accepted" if timed else found, reason="", median_us=found if timed else None)
        baselines = SimpleNamespace(fastest_us=10.0)
        return nullcontext(SimpleNamespace(measure=lambda source, trusted: verdict, baselines=baselines))

    task = Task(name="", source="", dims=[Dim(name="seq", low=1, high=16, size=8)])
    probes, bench = (
        [Probe(product=n, sizes=[n]) for n in (1, 8, 16)],
        SimpleNamespace(judge=SimpleNamespace(open=open_trial)),
    )
    winner, reason = _over_its_range(task, Winner(origin="compiler", kernel=""), 1.0, probes, Options(), bench)
    assert cause in reason and (winner is None) == bool(cause) and (winner and winner.up_to) == up_to
