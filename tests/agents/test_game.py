import json
import random
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file
from typer import Typer
from typer.testing import CliRunner

from hotloop.agents.policy import network
from hotloop.agents.policy.agent import GAMMA, Agent, Transition
from hotloop.agents.policy.env import KernelGame, Observation
from hotloop.agents.policy.network import embedder
from hotloop.agents.policy.players import QPlayer, greedy, wander
from hotloop.agents.policy.rules import Position, steps_in_turn, threading_moves
from hotloop.agents.policy.timer import PositionTimer
from hotloop.agents.search.optimize import search
from hotloop.agents.search.options import Options
from hotloop.commands.train import policy as train_policy
from hotloop.evals.benchmarks.resize import at_sizes
from hotloop.tasks import TaskError
from hotloop.tools.ir.text import parse
from hotloop.tools.judge.results import Verdict
from hotloop.tools.moves import Interchange, Map, Split
from hotloop.tools.target import H100

ROW_SUMS = """hotloop ir 1
inputs x
outputs y
x: f32[96, 512]
y: f32[96]

nest i k; warps 4
i:96 k:512
| y[i] += x[i, k]
"""


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def start():
    return Position(parse(ROW_SUMS), "cpu")


def fork():
    """One road dips and then reaches 4. The other stays at 2 for longer."""
    here = Observation("start", [("peak",), ("plateau",)], 1.0)
    for action, rewards in enumerate([(0.8, 4.0), (2.0, 2.0, 2.0, 2.0)]):
        before = here
        for step, reward in enumerate(rewards):
            last = step == len(rewards) - 1
            after = Observation("later", [] if last else [(f"road {action} step {step}",)], reward)
            yield Transition("fork", before, action if before is here else 0, reward, after, last)
            before = after


@pytest.mark.parametrize(
    ("objective", "values"),
    [("max", [GAMMA * 4, 2.0]), ("sum", [0.8 + GAMMA * 4, sum(2 * GAMMA**step for step in range(4))])],
)
def test_max_takes_the_peak_and_sum_takes_the_plateau(objective, values):
    agent, steps = Agent(embedder("hashed"), objective), list(fork())
    for step in steps:
        agent.remember(replace(step, before=wordy(step.before), after=wordy(step.after)))
    for _ in range(14):
        agent.learn(12)
    assert agent.act(wordy(steps[0].before)) == {"max": 0, "sum": 1}[objective]
    assert agent.values(wordy(steps[0].before)).tolist() == pytest.approx(values, rel=0.25)


def wordy(observation):
    """Training drops some of a move's words, so one is not enough."""
    return replace(observation, moves=[tuple(f"{word} {n}" for n in range(16)) for (word,) in observation.moves])


def test_a_step_is_rewarded_with_its_speedup_and_a_failure_ends_the_episode(start):
    def time_us(program):
        kinds = [loop.kind for loop in program.steps[0].loops]
        return None if kinds[0] == "lane" else 25.0 if "lane" in kinds else 100.0

    game = KernelGame(start, time_us, episode_moves=1)
    observation, _ = game.reset()
    assert (observation.text, observation.speedup, len(observation.moves)) == (ROW_SUMS, 1.0, len(start.moves))
    observation, reward, terminated, truncated, info = game.step(start.moves.index(Map("y", "k", "lane")))
    assert (reward, terminated, truncated, info["time_us"]) == (4.0, False, True, 25.0)
    assert "k:512@lane" in observation.text
    assert game.reset(options=info)[0].speedup == 4.0
    game.reset()
    assert game.step(start.moves.index(Map("y", "i", "lane")))[1:3] == (0.0, True)
    with pytest.raises(IndexError):
        game.step(-1)


def test_threads_are_given_after_the_game_and_only_to_parallel_loops(start):
    assert not [move for move in start.moves if isinstance(move, Map) and move.kind != "lane"]
    assert threading_moves(start.program, 4) == (Map("y", "i", "grid"),)
    assert threading_moves(start.after(Interchange("y", ("k", "i"))).program, 4) == ()


def test_a_description_holds_no_name_or_exact_size(start):
    other = Position(parse(ROW_SUMS.replace("y", "total").replace("k", "r").replace("512", "384")), "cpu")
    assert other.words == start.words
    assert "Map lane: loop 0 reduced depth 0" in start.words[start.moves.index(Map("y", "k", "lane"))]
    assert max(map(len, start.words)) <= network.MOST_WORDS


def test_players_build_on_the_fastest_position_or_ignore_it(start):
    fast = start.after(Split("y", "k", 16))
    results = {start: 9.0, fast: 1e-3, start.after(Split("y", "k", 2)): None}
    learned = QPlayer(network.load_network(network.SHIPPED)[0], embedder("hashed"))
    for player in (greedy, learned):
        assert next(player(results, random.Random(0))).played[:-1] == fast.played
    assert len({position.played[0] for position in wander(results, random.Random(0))}) > 8


def test_the_stopwatch_measures_once_and_refuses_other_values(start, tmp_path, monkeypatch):
    watch = PositionTimer(start.program, tmp_path)
    time_us = watch.time_us(start.program)
    assert 1 < time_us < 1e5
    assert watch.time_us(parse(ROW_SUMS.replace("+= x", "max= x"))) is None
    monkeypatch.setattr(PositionTimer, "time_afresh", None)
    assert PositionTimer(start.program, tmp_path).time_us(start.program) == time_us


def test_the_command_trains_a_policy_that_is_then_used(tmp_path, monkeypatch):
    monkeypatch.setenv("HOTLOOP_HOME", str(tmp_path))
    monkeypatch.setattr("hotloop.agents.policy.agent.FINAL_LESSONS", 1)
    (tmp_path / "op.py").write_text(at_sizes("mse_loss", (16, 256)).source)
    app = Typer()
    app.command()(train_policy)
    assert network.policy_path() == network.SHIPPED
    result = CliRunner().invoke(app, [str(tmp_path / "op.py"), "--steps", "3", "--json"])
    assert json.loads(result.stdout)["policy"] == str(network.policy_path()) == str(tmp_path / "policy.safetensors")
    assert network.load_network(network.policy_path())[1]["steps"] == "3"
    refused = CliRunner().invoke(app, ["--out", str(tmp_path / "op.py")])
    assert (refused.exit_code, "not a .safetensors file" in refused.stderr) == (2, True)


@pytest.mark.parametrize("flaw", ["header", "its format", "numbers that no training gives", "size mismatch"])
def test_a_bad_policy_file_is_refused(tmp_path, flaw):
    path, tensors = tmp_path / "policy.safetensors", network.QNetwork(4).state_dict()
    tensors["centre"] = torch.full((5 if "size" in flaw else 4,), torch.nan if "numbers" in flaw else 0.0)
    save_file(tensors, path, {"format": "older" if "format" in flaw else network.FORMAT, "state": "hashed"})
    if flaw == "header":
        path.write_bytes(path.read_bytes()[:40])
    with pytest.raises(TaskError, match=flaw):
        network.load_network(path)


def test_the_state_can_come_from_a_server(server, start):
    vector = {"object": "embedding", "index": 0, "embedding": [0.5, 0.25]}
    usage = {"prompt_tokens": 1, "total_tokens": 1}
    server.replies((200, {"object": "list", "model": "m", "data": [vector], "usage": usage}), server.fails(400, "no"))
    embed = embedder("openai/m", server.url)
    assert embed(start.text).tolist() == embed(start.text).tolist() == [0.5, 0.25]
    assert [request["input"] for request in server.requests] == [["i:96 k:512\n| y[i] += x[i, k]"]]
    with pytest.raises(TaskError, match="gave no embedding"):
        embed("other")


def test_a_kernel_without_a_grid_takes_every_step_on_one_multiprocessor():
    program = parse(ROW_SUMS)
    tiled = Map("y", "k", "lane").apply(Map("y", "i", "grid").apply(program))

    assert [steps_in_turn(program, 132), steps_in_turn(tiled, 132), steps_in_turn(tiled, 40)] == [96 * 512, 1, 3]


@pytest.mark.parametrize(("way", "device"), [("policy", "cpu"), ("random", "cpu"), ("policy", "cuda")])
def test_the_planner_plays_the_game_and_resumes_it(world, monkeypatch, tmp_path, way, device):
    """The compiler is real. Each kernel is far faster than the last, so the policy must build on it."""

    def verdict(stage, source, trusted, wrong):
        world.calls.append((stage, source, trusted))
        world.gpu_seconds += 1.0
        time_us = 80.0 / 100 ** len(world.judged("measure"))
        return Verdict(outcome="accepted", reason="", median_us=time_us, speedup=100 / time_us)

    monkeypatch.undo()
    monkeypatch.setenv("HOTLOOP_HOME", str(tmp_path))
    world._verdict, world.memory = verdict, None
    world.target = H100 if device == "cuda" else world.target
    task, options = at_sizes("l2_normalize", (96, 512)), Options(effort="quick", critic="off", search=way)
    assert search(task, options.model_copy(update={"max_gpu_time": 3}), world, world.folder).measurements == 3
    result = search(task, options, world, world.folder)

    measured = world.judged("measure")
    assert (result.strategy, result.measurements, len(measured), len(set(measured))) == (way, 8, 8, 8)
    assert ("omp parallel" if device == "cpu" else "triton.jit") in measured[0]
    assert way == "random" or len([move for move in result.moves if "grid" not in move]) >= 7
