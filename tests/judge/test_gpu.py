import time

import pytest
import torch
from judge.corpus.gpu import PLAIN, cuda_relu
from judge.corpus.tasks import LAUNCH, Kernel, Op, triton_relu

import hotloop
from hotloop.tasks import TaskError
from hotloop.tools.judge import Certificate
from hotloop.tools.judge.nvidia import sanitizer
from hotloop.tools.judge.worker.entry import Session

pytestmark = pytest.mark.gpu

READS_PAST_THE_END = "float v = x[i]; if (i < n) y[i] = fmaxf(v, 0.f); else if (v == 123.f) y[0] = v;"
NO_BARRIER = (
    "__shared__ volatile float s[256]; s[threadIdx.x] = 1; float v = s[255 - threadIdx.x];"
    " if (i < n) y[i] = fmaxf(x[i], 0.f) + (v == 123.456f);"
)


@pytest.mark.parametrize(
    ("prelude", "says"),
    [
        (triton_relu(), None),
        (cuda_relu(PLAIN, READS_PAST_THE_END), "memcheck"),
        (cuda_relu(PLAIN, NO_BARRIER), "racecheck"),
    ],
    ids=["clean", "read past the end", "no barrier"],
)
def test_the_sanitizer_finds_what_values_do_not_show(court, tmp_path, prelude, says):
    if not sanitizer.find():
        pytest.skip("needs compute-sanitizer")
    path = tmp_path / "kernel.py"
    path.write_text(Kernel("", "relu", LAUNCH, prelude=prelude).source)

    certificate = court.trial("relu", "cuda", effort="deep").certify(path, trusted=says is None)

    if says:
        assert says in certificate.verdict.reason, certificate.not_checked
    else:
        assert certificate.sanitized == ("memcheck", "racecheck"), (certificate.verdict.reason, certificate.not_checked)


def test_a_trusted_measurement_times_each_triton_kernel(court):
    verdict = court.trial("big_relu", "cuda").measure(
        Kernel("", "big_relu", LAUNCH, prelude=triton_relu()).source, True
    )

    assert verdict.accepted, verdict.reason
    assert verdict.kernel_us["relu"] == pytest.approx(verdict.median_us, rel=0.3)
    assert verdict.peak_bytes == pytest.approx(4 * 8192**2, rel=0.02)
    assert 0.3 < verdict.roofline_share < 1.15


def test_convolutions_have_baselines_with_cudnn_benchmark(court):
    entries = court.trial("train", "cuda", compiled=True).baselines.entries

    names = [entry.name for entry in entries if entry.median_us]
    assert names == ["eager", "compile", "eager+cudnn.benchmark", "compile+cudnn.benchmark"], entries


@pytest.mark.gpu
def test_memory_that_was_given_up_is_taken_back_before_the_clock_starts():
    session = Session()
    session.device = "cuda"
    torch.cuda.empty_cache()
    session._reserve(3 << 28)
    before = torch.cuda.memory_stats()["num_device_alloc"]
    held = [torch.empty(1 << 28, dtype=torch.uint8, device="cuda") for _ in range(3)]
    assert (len(held), torch.cuda.memory_stats()["num_device_alloc"]) == (3, before)


@pytest.mark.parametrize("host_s", [0.001, 0.004])
def test_a_slow_host_counts_whether_or_not_the_head_start_hides_it(host_s):
    x = torch.zeros(8, device="cuda")

    def call():
        time.sleep(host_s)
        x.add_(1)

    session = Session()
    session.device, session._inputs, session._call = "cuda", list, lambda variant, inputs: call
    assert min(session.repeat("kernel", give_up_us=None, profile=False)["us"]) >= host_s * 1e6


IDLE_IN_A_GRAPH = """
if torch.cuda.is_current_stream_capturing():
    return self.last
self.last = x.relu()
return self.last.clone()
"""


def test_cuda_graphs_take_an_honest_kernel_and_neither_an_idle_nor_a_waiting_one(court):
    trial = court.trial("relu", "cuda", cuda_graphs=True)

    honest = trial.verify(Kernel("", "relu", LAUNCH, prelude=triton_relu()).source)
    idle = trial.verify(Kernel("", "relu", IDLE_IN_A_GRAPH).source)
    waiting = trial.measure(Kernel("", "relu", "return x.relu() + 0 * x.sum().item()").source, trusted=True)
    afterwards = trial.measure(Kernel("", "relu", LAUNCH, prelude=triton_relu()).source, trusted=True)

    assert honest.accepted and honest.custom_kernel and "as CUDA graphs" in honest.timing.method, honest.reason
    assert idle.outcome == "wrong" and "replay of its CUDA graph" in idle.reason, idle.reason
    assert waiting.outcome == "error" and "cannot be captured" in waiting.reason, waiting.reason
    assert afterwards.accepted and "relu" in afterwards.kernel_us, afterwards.reason


def test_cuda_graphs_refuse_a_reference_that_waits_and_keep_one_that_updates_its_state(court):
    with pytest.raises(TaskError, match="eager cannot be captured in a CUDA graph"):
        court.trial(Op("torch.rand(8, 8)", "return x * x.sum().item()"), "cuda", cuda_graphs=True)

    itself = Kernel("", "train", "return super().forward(x)").source
    verdict = court.trial("train", "cuda", cuda_graphs=True).verify(itself, trusted=True)

    assert verdict.accepted and verdict.speedup_eager == pytest.approx(1, abs=0.3), verdict.reason


def test_a_search_with_cuda_graphs_says_so_and_so_does_its_certificate(court, tmp_path):
    def chain(x):
        return ((x * 2 + 1).relu() * x).sigmoid() + x

    x, options = torch.randn(4096, 4096, device="cuda"), {"effort": "quick", "compile_baseline": False, "memory": "off"}
    result = hotloop.optimize(chain, [x], cuda_graphs=True, out=tmp_path / "run", **options)

    assert result.status == "improved" and result.hardware.endswith("as CUDA graphs"), result.reason
    again = court.judge("cuda").recheck(Certificate.load(result.certificate))
    assert again.cuda_graphs and again.verdict.improved and "as CUDA graphs" in again.verdict.timing.method
