"""The judge's side of --cuda-graphs, with a replay of the ATen ops that a call made in place of a CUDA graph."""

import pytest
from judge.corpus.tasks import OPS, Kernel

from hotloop.agents.search.options import Options
from hotloop.agents.search.run import hardware_of
from hotloop.tools.judge import judge
from hotloop.tools.target import H100

RECORDER = """
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from hotloop.tools.judge.timing import clock
from hotloop.tools.judge.worker import entry

class Recorder(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls.append((func, args, kwargs or {}, func(*args, **(kwargs or {}))))
        return self.calls[-1][-1]

def capture(call):
    with Recorder() as recorder:
        recorder.calls = []
        result = call()

    def replay():
        for func, args, kwargs, old in recorder.calls:
            new = func(*args, **kwargs)
            for target, source in zip(tree_leaves(old), tree_leaves(new)):
                if isinstance(target, torch.Tensor) and not func.is_view and target is not source:
                    target.copy_(source)
        return result
    return replay

def capturing():
    return torch._C._len_torch_dispatch_stack() and "Recorder" in str(torch._C._get_dispatch_stack_at(0))

if entry._session:
    entry._session._instruments = tuple(capture if x is clock.capture else x for x in entry._session._instruments)
    clock.capture = capture
"""
IDLE = "if capturing():\n    return self.last\nself.last = x.relu()\nreturn self.last.clone()"
FITTED = "if not capturing():\n    self.signed = bool(x.min() < 0)\nreturn x.relu() if self.signed else x + 0"
REFUSING = "if capturing():\n    raise RuntimeError('not while capturing')\nreturn x.relu()"


@pytest.fixture
def open_trial(court, monkeypatch):
    def opened(op):
        task = OPS[op].task(op)
        task = task.model_copy(update={"source": task.source + RECORDER})
        return court.judge().open(task, compiled=False, cuda_graphs=True)

    monkeypatch.setattr(judge, "check_graphs", lambda device, cuda_graphs: None)
    return opened


def test_every_case_meets_a_graph_that_was_captured_on_other_values(open_trial):
    with open_trial("relu") as trial:
        honest, idle, fitted, refusing = (
            trial.verify(Kernel("", "relu", body, prelude=RECORDER).source)
            for body in ("return x.relu()", IDLE, FITTED, REFUSING)
        )

    assert honest.accepted and honest.timing.interval, honest.reason
    for cheat in (idle, fitted):
        assert cheat.outcome == "wrong" and "replay of its CUDA graph" in cheat.reason
    assert refusing.outcome == "error" and "cannot be captured in a CUDA graph (line" in refusing.reason


@pytest.mark.parametrize("op", ["train", "eval"])
def test_a_graph_follows_new_weights_and_updates_the_state(open_trial, op, tmp_path):
    (tmp_path / "kernel.py").write_text(source := Kernel("", op, "return super().forward(x)", prelude=RECORDER).source)
    with open_trial(op) as trial:
        measured, certificate = trial.measure(source, trusted=True), trial.certify(tmp_path / "kernel.py", True)

    assert measured.accepted and certificate.verdict.accepted, (measured.reason, certificate.verdict.reason)
    assert certificate.cuda_graphs


def test_times_with_and_without_graphs_are_kept_apart():
    assert "cuda_graphs" not in Options().identity() and Options(cuda_graphs=True).identity()["cuda_graphs"]
    assert hardware_of(H100, cuda_graphs=True) != hardware_of(H100) == H100.name
