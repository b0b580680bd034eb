"""A plain function's Python is skipped, and never where that could be told."""

import math
import sys
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from hotloop.tools.models.matcher import Declined
from hotloop.tools.models.survey import region_and_spot
from hotloop.tools.partition import cuts, tape
from hotloop.tools.partition.graphs import forward_of
from hotloop.tools.replay.recording import FunctionSite
from hotloop.tools.replay.shortcuts import NotedMatcher, Shortcut

RATE, SHIFT, LOG = 0.5, torch.ones(4), []


def smooth(x):
    return torch.nn.functional.pad(x, (1, 1))[2:] * math.sqrt(RATE) + SHIFT


def step(x, matrix, turns=2):
    for _ in range(turns):
        x += smooth(x)
    y = (matrix @ x).exp() / len(x)
    return y[:2], [x, y.sum()], turns


def logs(x, matrix):
    LOG.append(1)
    return x.cos() * len(LOG)


def branches(x, matrix):
    return x.cos() + 1 if (x * 2).sum() > 0 else x.sin()


def counts(x, matrix):
    return (x * 2).cos() / len(x[x > 0])


def shortcut_of(function, declines=()):
    """Every second region has its own ops for a kernel."""
    graph = tape.record(partial(function, torch.ones(4), torch.eye(4)), "cpu")
    site = FunctionSite(name="", path="", line=0)
    regions = [region_and_spot(piece, site)[0] for piece in cuts.partition(graph).pieces[::2]]

    def load(region):
        def kernel(*inputs):
            if declines:
                raise Declined
            return forward_of(region.source)(*inputs)

        return kernel

    matcher = NotedMatcher(regions, "cpu", load)
    return Shortcut(function, matcher), matcher


def test_a_plain_function_follows_its_arguments_and_its_globals(monkeypatch):
    torch.manual_seed(0)
    shortcut, matcher = shortcut_of(step, declines := [])

    def python_runs(**kwargs):
        x, matrix, seen = torch.randn(4), torch.randn(4, 4) / 9, []
        wanted = step(x.clone(), matrix, **kwargs)
        sys.setprofile(lambda frame, event, _: seen.append(frame.f_code))
        try:
            found = shortcut(x, matrix, **kwargs)
        finally:
            sys.setprofile(None)
        assert_close(found, wanted)
        assert found[1][0] is x
        return step.__code__ in seen

    assert [python_runs() for _ in range(3)] == [True, False, False] and matcher.calls.total() == 3
    declines.append(True)
    monkeypatch.setitem(globals(), "SHIFT", torch.zeros(4))
    assert not python_runs() and python_runs(turns=1)
    monkeypatch.setitem(globals(), "RATE", 2.0)
    assert python_runs() and not python_runs()
    monkeypatch.setitem(globals(), "smooth", lambda x: x * len(LOG))
    assert python_runs() and python_runs()


@pytest.mark.parametrize("function", [logs, branches, counts])
def test_what_depends_on_more_is_not_skipped(function):
    shortcut, _ = shortcut_of(function)
    for x in torch.tensor([[1.0, 2, 3, 4], [1, 2, 3, 4], [1, -2, -3, -4]]):
        found, before = shortcut(x, torch.eye(4)), len(LOG)
        del LOG[before - 1 :]
        assert_close(found, function(x, torch.eye(4)))
