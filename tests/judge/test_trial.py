import weakref

import pytest
import torch
from judge.corpus.tasks import LAUNCH, OPS, Kernel, Op, triton_relu
from judge.corpus.wrong import CACHED

from hotloop.tasks import TaskError
from hotloop.tasks.capture.live import from_live
from hotloop.tools.judge import Judge, Verdict

RELU = Kernel("", "relu", "return x.relu()").source
ZEROED = "self.fc = nn.Linear(8, 8)\nnn.init.zeros_(self.fc.weight)\nnn.init.zeros_(self.fc.bias)"


def like(op, forward):
    return f"{op.source}\nclass ModelNew(Model):\n    def forward(self, {op.arguments}):\n        {forward}\n"


def test_baselines_count_bytes_and_flops(court):
    baselines = court.trial("matmul").baselines

    assert (baselines.bytes, baselines.flops) == (4 * (2 * 64 * 96 + 64 * 64), 2 * 64 * 96 * 64)
    assert 1e-8 < baselines.tolerance < 1e-6
    assert not baselines.degenerate


def test_torch_compile_is_a_baseline_and_the_caller_works_meanwhile(court):
    done = []

    with court.judge().open(OPS["relu"].task(), meanwhile=lambda: done.append(True)) as trial:
        verdict = trial.measure(RELU, trusted=True)

    times = {entry.name: entry.median_us for entry in trial.baselines.entries}
    assert done == [True]
    assert trial.baselines.fastest_us == min(times["eager"], times["compile"])
    assert verdict.speedup_compile == pytest.approx(times["compile"] / verdict.median_us)
    assert Verdict.model_validate_json(verdict.model_dump_json()) == verdict


@pytest.mark.parametrize(
    ("forward", "degenerate"),
    [
        ("y = self.fc(x).amax(1, keepdim=True)\nreturn y - y.mean(1, keepdim=True)", True),
        ("return self.fc(x).softmax(1).sum(1)", True),
        ("return torch.relu(self.fc(x) - 5)", False),
        ("return self.fc(x) * 1e-6 + 1", False),
    ],
)
def test_only_a_constant_task_is_degenerate(court, forward, degenerate):
    op = Op("torch.rand(4, 8)", forward, "self.fc = nn.Linear(8, 8)")
    trial = court.trial(op)

    verdict = trial.measure(like(op, "return super().forward(x)"), trusted=True)

    assert trial.baselines.degenerate == degenerate
    assert verdict.accepted
    assert (verdict.speedup is None) == degenerate


def test_zeroed_weights_are_flagged_and_hide_nothing(court):
    op = Op("torch.rand(4, 8)", "return self.fc(x)", ZEROED)
    trial = court.trial(op)

    assert "constant" in trial.baselines.warnings[0]
    assert trial.verify(like(op, "return torch.zeros_like(x)"), trusted=True).outcome == "wrong"


def test_tolerance_is_not_taken_from_an_output_of_pure_rounding_error(court):
    op = Op("torch.rand(4, 8)", "return self.norm(x).mean(1)", "self.norm = nn.LayerNorm(8)")

    assert 0 < court.trial(op).baselines.tolerance < 1e-5


@pytest.mark.parametrize(
    ("forward", "says"),
    [
        ("raise KeyError('lost')", "KeyError.*lost"),
        ("return x + torch.randn_like(x)", "random numbers"),
        ("return 'text'", "returns a str"),
        ("x + 1", "returns no tensor"),
        pytest.param("return x.to('cpu' if x.is_cuda else 'cuda')", "task is for the", marks=pytest.mark.gpu),
    ],
)
def test_a_bad_reference_is_the_tasks_fault(court, forward, says):
    with pytest.raises(TaskError, match=says):
        court.trial(Op("torch.rand(4, 8)", forward))


def test_a_case_that_breaks_the_reference_is_skipped_and_recorded(court):
    verdict = court.trial("kl").verify(like(OPS["kl"], "return super().forward(a, b)"), trusted=True)

    assert verdict.accepted
    assert {case.name: case.note for case in verdict.cases}["signed"] == "the reference gives NaN"


def test_frozen_weights_may_be_packed_once_but_not_ignored(court):
    trial = court.trial("linear", frozen_weights=True)
    no_bias = CACHED.replace("+ self.fc.bias", "")

    assert trial.verify(Kernel("", "linear", CACHED).source, trusted=True).accepted
    assert not trial.verify(Kernel("", "linear", no_bias).source, trusted=True).accepted


@pytest.mark.parametrize(("precision", "accepted"), [("tf32", False), ("half", True)])
def test_precision_says_whether_bfloat16_will_do(court, precision, accepted):
    trial = court.trial("gelu", precision=precision)

    verdict = trial.verify(like(OPS["gelu"], "return F.gelu(x).bfloat16().float()"), trusted=True)

    assert verdict.accepted == accepted
    assert any("autocast" in entry.name for entry in trial.baselines.entries) == (precision == "half")


def test_large_weights_are_shared_and_still_followed(court):
    op = Op("torch.rand(1, 3000)", "return x * self.w[7]", "self.w = nn.Parameter(torch.ones(3000, 3000))")
    trial = court.trial(op)

    assert "'weights'" in trial.verify(like(op, "return x.clone()"), trusted=True).reason
    assert "changed w" in trial.measure(like(op, "self.w[0] += 1; return x.clone()"), trusted=True).reason
    assert trial.measure(like(op, "return self.w[7] * x"), trusted=True).accepted


def test_an_interpreted_verdict_is_provisional_and_has_no_speed(court):
    verdict = court.trial("relu").verify(Kernel("", "relu", LAUNCH, prelude=triton_relu()).source)

    assert (verdict.accepted, verdict.provisional, verdict.custom_kernel) == (True, True, True)
    assert (verdict.speedup, verdict.median_us, verdict.improved) == (None, None, False)


def test_a_hang_costs_only_that_candidate(court):
    court.adjourn()
    with Judge("cpu", "none", timeout_s=5) as judge, judge.open(OPS["relu"].task(), compiled=False) as trial:
        hung = trial.measure(Kernel("", "relu", "import time\ntime.sleep(600)").source, trusted=True)
        after = trial.measure(RELU, trusted=True)

    assert (hung.outcome, after.outcome) == ("timeout", "accepted")


def test_running_out_of_memory_is_not_called_wrong(court):
    verdict = court.trial("relu").verify(Kernel("", "relu", "return torch.ones(1 << 58)").source)

    assert verdict.outcome == "memory"


def test_deep_effort_counts_the_seeded_faults_that_are_caught(court, tmp_path):
    init = "self.fc = nn.Linear(8, 8)\nself.unused = nn.Parameter(torch.ones(3))"
    op = Op("torch.rand(4, 8)", "return self.fc(x)", init)
    (tmp_path / "kernel.py").write_text(like(op, "return x @ self.fc.weight.t() + self.fc.bias"))

    strength = court.trial(op, effort="deep").certify(tmp_path / "kernel.py", trusted=True).strength

    assert strength.missed == ("dropped parameter unused",)
    assert set(strength.caught) == {
        *("dropped output tail", "dropped input tail", "lower precision", "wrong axis"),
        *("dropped parameter fc.weight", "dropped parameter fc.bias"),
    }


@pytest.mark.parametrize(
    "forward", ["return (x + 12582912.0) - 12582912.0", "total = x + 0.7\nreturn total, (total - x) - 0.7"]
)
def test_a_large_error_of_eagers_refuses_the_task(court, forward):
    with pytest.raises(TaskError, match="eager itself is far from the truth"):
        court.trial(Op("torch.randn(4, 64)", forward))


def test_a_large_error_of_eagers_skips_the_case(court):
    op = Op("torch.randn(4, 64)", "return (x + 1e3) - 1e3")

    verdict = court.trial(op, effort="normal").verify(like(op, "return super().forward(x)"), trusted=True)

    skipped = {case.name: case.note for case in verdict.cases if case.status == "skipped"}
    assert verdict.accepted
    assert "eager itself is far from the truth" in skipped["tiny"]


def test_gradients_inside_keep_their_casts(court):
    inner = "with torch.enable_grad():\n    y = x.detach().requires_grad_()\n"
    op = Op("torch.randn(4, 64)", inner + "    return torch.autograd.grad(y.half().float().square().sum(), y)[0]")
    trial = court.trial(op)

    assert trial.verify(like(op, "return (2 * x.half()).float()"), trusted=True).accepted
    assert not trial.verify(like(op, "return 2 * x"), trusted=True).accepted


@pytest.mark.parametrize(
    ("op", "forward", "says"),
    [
        ("relu", "return x.t().contiguous().relu().t()", "strides (1, 25), but the reference's has (41, 1)"),
        ("pair", "return [scale * x, x.mean(1)]", "returns [Tensor, Tensor]"),
    ],
)
def test_a_form_that_only_warns_a_stranger_rejects_our_own_kernel(court, op, forward, says):
    source = Kernel("", op, forward).source

    stranger, ours = court.trial(op).verify(source), court.trial(op).measure(source, trusted=True)

    assert (stranger.outcome, ours.outcome) == ("accepted", "wrong")
    assert says in stranger.warnings[0] == ours.reason


@pytest.mark.parametrize("total", ["index_add(0, at, x)", "index_put((at,), x, accumulate=True)"])
def test_a_sum_by_index_may_not_count_on_rising_positions(court, total):
    op = Op("torch.randn(64, 8), torch.arange(64) // 4", f"return x.new_zeros(16, 8).{total}", arguments="x, at")
    trial, right = court.trial(op), "return x.new_zeros(16, 8).index_add(0, at, x)"

    assert trial.verify(like(op, right), trusted=True).accepted
    assert "'integers'" in trial.verify(like(op, right.replace("at, x", "at.sort().values, x")), trusted=True).reason


def test_what_could_not_be_varied_is_named(court, tmp_path):
    init = "self.register_buffer('causal', torch.ones(8, 8).tril().bool())"
    inputs = "torch.randn(8, 8), torch.ones(8).bool(), torch.full((8,), 5), torch.arange(8)"
    op = Op(inputs, "return (x * self.causal * n + at)[rows]", init, "x, rows, n, at")
    (tmp_path / "kernel.py").write_text(like(op, "return x * self.causal * n + at"))

    certificate = court.trial(op).certify(tmp_path / "kernel.py", trusted=True)

    notes = [note.partition(":")[0] for note in certificate.not_checked]
    assert certificate.verdict.cases[-1].name == "integers"
    assert certificate.verdict.cases[-1].status == "passed"
    assert {"other values of input 1", "other values of causal", "input 3 out of order"} <= set(notes)


def test_a_live_modules_integers_are_varied(court, tmp_path):
    task = from_live(lambda ids: ids * 3 + 1, [torch.arange(64).flip(0)], tmp_path, device="cpu")
    first = "class ModelNew(Model):\n    def forward(self, x):\n        return vars(self).setdefault('x', x * 3) + 1\n"

    with court.judge().open(task, compiled=False) as trial:
        assert not trial.baselines.degenerate
        assert "'integers'" in trial.verify(task.source + first, trusted=True).reason


def test_a_turn_that_runs_out_of_memory_frees_what_it_had_made(court):
    made = []

    def truth():
        scores = torch.ones(8)
        made.append(weakref.ref(scores))
        raise torch.OutOfMemoryError("no room")

    with pytest.raises(torch.OutOfMemoryError) as failure, court.trial("matmul")._bench.turn():
        truth()

    assert failure.value.__traceback__ and made[0]() is None
