"""The bins, the scores, the record and the learned forecaster."""

import json
from importlib import resources

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from hotloop.agents.critic import bins, grpo, record, scores, storage, training
from hotloop.agents.critic.panel import Opinion, Panel, decide
from hotloop.agents.critic.record import LEARNED, ScoredForecast, Tally, fit_blend
from hotloop.agents.critic.samples import Sample, by_task, op_kind, read_samples
from hotloop.agents.critic.scores import Scored
from hotloop.agents.llm.model_critic import forecast_in
from hotloop.commands.train import train_commands
from hotloop.evals.benchmarks.critic import replay
from hotloop.tasks import load_task
from hotloop.tools import compiler
from hotloop.tools.compiler import Recipe
from hotloop.tools.target import H100, Target

SURE = np.eye(bins.OUTCOMES)
SLOW, WIN = 2, bins.TIES + 1
DATA = resources.files("hotloop.memory") / "data"


@pytest.fixture(scope="module")
def pool():
    return by_task(read_samples(DATA / "cpu-pool.jsonl"))


def entry(outcome, acted_on=SURE[SLOW], weight=1.0, hardware="here", **forecasters):
    said = {name: list(each) for name, each in forecasters.items()}
    return ScoredForecast(
        run="", hardware=hardware, forecasters=said, probabilities=list(acted_on), outcome=outcome, weight=weight
    )


def kernel(name, time_us=None, task="a", **features):
    features = {"bytes": 1e7, "vector_ops": 1e5, "input_bytes": 1, "output_bytes": 1} | features
    fields = {"hardware": "New CPU, 1 threads", "strategy": "fused", "moves": [], "task_hash": task}
    return Sample(candidate=name, time_us=time_us, features=features, **fields)


def train(*arguments):
    return CliRunner().invoke(train_commands, ["critic", *map(str, arguments)], catch_exceptions=False)


@pytest.mark.parametrize(
    ("time_us", "label"),
    [(None, "fails"), (500, "under 0.25x"), (104, "0.8x to 0.97x"), (100, "0.97x to 1.03x"), (10, "over 2x")],
)
def test_a_time_falls_in_the_bin_that_its_label_names(time_us, label):
    assert bins.LABELS[bins.outcome(100, time_us)] == label


def test_a_forecast_follows_a_faster_incumbent():
    tie_or_failure = 0.9 * SURE[bins.TIES] + 0.1 * SURE[bins.FAILS]
    assert bins.rebased(tie_or_failure, 100, 65) == pytest.approx(0.9 * SURE[3] + 0.1 * SURE[bins.FAILS])


def test_scores_by_hand():
    halves = (SURE[3] + SURE[4]) / 2
    assert scores.brier(np.array([halves, SURE[8]]), [3, 0]).tolist() == [0.25, 1.0]
    assert scores.crps(np.array([SURE[4], SURE[8]]), [3, 0]).tolist() == [1 / 8, 1.0]

    likely = 0.75 * SURE[SLOW] + 0.25 * SURE[WIN]
    honest = scores.score([Scored(likely, SLOW, 3), Scored(likely, WIN, 1)])
    assert (honest.calibration_error, honest.win_calibration_error) == pytest.approx((0, 0))
    mixed = scores.score([Scored(SURE[SLOW], SLOW), Scored(likely, WIN)])
    assert mixed.calibration_error == pytest.approx(0.375)
    assert (mixed.error_by_coverage[1.0], mixed.error_by_coverage[0.4]) == (0.5, 0.0)


@pytest.mark.parametrize(
    ("reply", "first"),
    [
        ("x[0] is slow.\r\n[1, 0, 0, 0, 0, 0, 0, 0, 0]\r\nNo: [50%, 0, 0, 0, 25%, 25%, 0, 0, 0]", 0.5),
        ("[.2 0.2 2e-1 0.2 0.2 0 0 0 0]", 0.2),
        ("[0.5, 0.5]", None),
        ("[0, 0, 0, 0, 0, 0, 0, 0, 0]", None),
        ("[-1, 2, 0, 0, 0, 0, 0, 0, 0]", None),
        ("[nan, inf, 0, 0, 0, 0, 0, 0, 1]", None),
    ],
)
def test_reading_a_reply(reply, first):
    assert (forecast_in(reply) or [None])[0] == pytest.approx(first)


def test_trust_takes_evidence_and_is_lost_by_dropping_winners():
    assert not Tally.of([entry(SLOW)] * 31).trustworthy
    assert Tally.of([entry(SLOW)] * 32).trustworthy
    spotted = [entry(WIN, SURE[WIN])] * 10
    assert Tally.of([entry(SLOW)] * 200 + spotted + [entry(WIN)]).trustworthy
    assert not Tally.of([entry(SLOW)] * 200 + spotted + [entry(WIN, weight=10)]).trustworthy
    assert not Tally.of([entry(SLOW)] * 200 + [entry(WIN)] * 4).trustworthy  # "everything loses" is seldom wrong


def test_weight_goes_to_whoever_was_right_and_a_braggart_is_tempered():
    outcomes = [SLOW, WIN, 3, 4] * 50
    entries = [entry(each, learned=SURE[SLOW], model=0.91 * SURE[each] + 0.01) for each in outcomes]
    blend = fit_blend([LEARNED, "model"], entries)
    assert blend.weights["model"] > 0.85 and blend.temperatures[LEARNED] > 2
    assert fit_blend([LEARNED, "model"], []).weights["model"] < 0.25
    assert blend({LEARNED: SURE[SLOW], "model": SURE[WIN]}).sum() == pytest.approx(1)


def test_the_record_outlives_a_torn_line(tmp_path):
    path = tmp_path / "record.jsonl"
    record.append_entry(path, entry(1))
    path.write_bytes(path.read_bytes() + b'\n{"version": 1, "ru\xff')
    for each in (entry(2, hardware="elsewhere"), entry(3)):
        record.append_entry(path, each)
    assert [each.outcome for each in record.read_entries(path, "here")] == [1, 3]


def test_a_tenth_of_the_dropped_are_audited_and_only_once_no_hope_is_left():
    losers = [Opinion(str(number), SURE[SLOW]) for number in range(2000)]
    assert sum(decision == "audit" for _, decision in decide(losers, None, "0")) == pytest.approx(200, abs=40)
    hopes = [Opinion("good", SURE[WIN]), Opinion("better", SURE[WIN + 1])]
    assert [(each.candidate, fate) for each, fate in decide(losers + hopes, 1, "0")] == [("better", "measure")]
    assert {fate for _, fate in decide(hopes, 0, "0")} <= {"drop", "audit"}


def test_the_shipped_forecaster_ranks_its_pool_and_comes_from_it(pool):
    learned = storage.shipped("cpu")
    needed = [replay.measurements_needed(replay.by_cost(task, learned, 0)) for task in pool]
    assert np.mean(needed) < 0.5 * np.mean([replay.needed_at_random(task) for task in pool])
    assert training.fit(pool).parameters == pytest.approx(learned.parameters, abs=0.01)


def test_the_shipped_forecasters_defer_on_new_hardware_and_on_a_new_kind_of_op(pool):
    cpu, softmax = storage.shipped("cpu"), next(task for task in pool if task[0].task == "softmax")
    assert Panel(cpu.hardware, cpu).doubt([LEARNED], softmax[:2], []) == ""
    assert "hardware" in Panel("Another CPU, 8 threads", cpu).doubt([LEARNED], softmax[:2], [])
    assert Panel(H100.name, storage.shipped("cuda")).doubt([LEARNED], softmax, []) == ""
    assert "hardware" in Panel("NVIDIA A100", storage.shipped("cuda")).doubt([LEARNED], softmax, [])
    stranger = Panel(cpu.hardware, cpu.model_copy(update={"families": {"scan": 100}}))
    assert [stranger.doubt([LEARNED], softmax[:count], []) for count in (11, 12)] == ["this kind of op is new", ""]


def test_memory_and_the_tasks_own_timings_overturn_the_shipped_rates():
    """On this made-up machine, far accesses are free."""
    learned, near, far = storage.shipped("cpu"), kernel("near", 1000), kernel("far", far=4e6)

    def chance_to_hold_its_own(forecaster, measured):
        return forecaster.forecasts([far], measured, 1000)[0][bins.TIES - 1 :].sum()

    memory = [kernel(f"{count}", 1000, f"{task}", far=count * 1e6) for task in range(30) for count in range(6)]
    assert chance_to_hold_its_own(learned, [near]) < 0.1
    assert chance_to_hold_its_own(learned.updated(memory), [near]) > 0.5
    assert chance_to_hold_its_own(learned, [near, *memory[3:6]]) > 0.5


def test_failures_of_a_strategy_raise_the_chance_of_another():
    learned, timed = storage.shipped("cpu"), [kernel("a", 100)]
    chances = [learned.forecasts([kernel("b")], timed + [kernel("c")] * count, 100)[0][bins.FAILS] for count in (0, 4)]
    assert chances == pytest.approx([0, 0.5], abs=0.01)


def test_a_kernel_that_is_only_untimed_teaches_nothing():
    samples = [kernel(outcome).model_copy(update={"outcome": outcome}) for outcome in ("accepted", "memory", "wrong")]
    assert [each.candidate for each in by_task(samples)[0]] == ["wrong"]


def test_features_tell_the_kind_of_op_and_a_reduction_without_lanes():
    target, trace = Target("cpu", "", "x86_64", 1), compiler.trace(*load_task("softmax", device="cpu").sketch())
    vectorised, plain = compiler.build(trace, target, {}).features, compiler.rebuild(trace, target, Recipe(())).features
    assert (vectorised["scalar_special"], plain["scalar_special"]) == (0, 2048 * 2048)
    assert (vectorised["chained"], plain["chained"]) == (2 * 2048 * 32, 2 * 2048 * 2048)
    assert op_kind(kernel("", **vectorised)) == op_kind(kernel("", **plain)) == "normalisation"


@pytest.fixture
def small_pool(tmp_path):
    rows = (DATA / "cpu-pool.jsonl").read_text().splitlines()
    kept = [row for row in rows if json.loads(row)["task"] in ("softmax", "gelu", "cumsum")]
    (tmp_path / "pool.jsonl").write_bytes(("\ufeff" + "\r\n".join(kept) + "\r\n\r\n").encode())
    return tmp_path / "pool.jsonl"


def test_training_leaves_a_forecaster_where_a_run_finds_it(small_pool, tmp_path):
    from hotloop.memory.store import Memory

    memory = Memory(tmp_path / "memory.sqlite")
    found = json.loads(train(small_pool, "--memory", memory.path, "--json").stdout)
    assert (found["tasks"], found["measurements"], found["scores"]["learned"]["count"]) == (3, 60, 57)
    window = [kernel("a", 100, windows=1)]
    assert storage.open_panel(found["hardware"], "cpu", None, "").doubt([LEARNED], window, []) == ""
    assert storage.open_panel(found["hardware"], "cpu", memory, "").doubt([LEARNED], window, []) != ""


@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        ("task,time\n", [], "line 1: Invalid JSON"),
        ('\n{"version": 2}', [], "line 2: version"),
        ("", [], "Found 0"),
        ("", [DATA / "cpu-pool.jsonl", DATA / "h100-pool.jsonl"], "--hardware"),
        ("", ["--reward", "accuracy"], "brier, crps or both"),
    ],
)
def test_bad_training_data_is_named(tmp_path, text, flags, cause):
    (tmp_path / "pool.jsonl").write_text(text)
    done = train(tmp_path / "pool.jsonl", "--out", tmp_path / "out.json", *flags)
    assert done.exit_code == 2 and cause in done.stderr
    assert not (tmp_path / "out.json").exists()


def test_hardware_can_be_chosen_whose_name_is_part_of_another(pool, tmp_path):
    names, path = [H100.name, f"{H100.name}, as CUDA graphs"], tmp_path / "both.jsonl"
    rows = (each.model_copy(update={"hardware": name}) for name in names for task in pool[:2] for each in task)
    path.write_text("\n".join(each.model_dump_json() for each in rows))
    for name in names:
        assert [task[0].hardware for task in storage.read_tasks([path], None, name)] == [name, name]


def test_rewards_by_hand():
    forecasts = np.array([SURE[3], (SURE[3] + SURE[4]) / 2, SURE[4]])
    assert grpo.rewards(forecasts, 3, "brier").tolist() == [2.0, 1.25, 0.0]
    assert grpo.rewards(forecasts, 3, "crps").tolist() == [2.0, 1.5 - 1 / 32, 7 / 8]


def test_grpo_improves_a_tiny_model_on_held_out_ops_and_its_adapter_loads(small_pool, tmp_path):
    pytest.importorskip("peft")
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    from hotloop.agents.critic.local import loaded

    words = ["?", *"0123456789ABCDEFGHI+-", "Map", "Split", "Fuse", "lane"]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path / "base")
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=len(words), initializer_range=0.1, **sizes)).save_pretrained(
        tmp_path / "base"
    )

    flags = ["--steps", 100, "--seed", 1, "--device", "cpu", "--out", tmp_path / "adapter", "--json"]
    found = json.loads(train(small_pool, "--language-model", tmp_path / "base", *flags).stdout)
    assert found["held_out"] == ["normalisation"]
    assert found["scores"]["after"]["brier"] < found["scores"]["before"]["brier"] - 0.01

    first = grpo.questions([task for task in by_task(read_samples(small_pool)) if task[0].task == "softmax"], 1)[0]
    saved = json.loads((tmp_path / "adapter" / "report.json").read_text())["forecasts"]["after"][0]
    assert loaded(tmp_path / "adapter").forecast(first.incumbent, first.candidate) == pytest.approx(saved, abs=1e-3)
