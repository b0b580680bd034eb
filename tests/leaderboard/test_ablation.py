import pytest

from hotloop.evals.leaderboard import ablation
from hotloop.evals.leaderboard.runs import read_runs
from hotloop.memory.events import CandidateForecast, CandidateJudged, PhaseTimed


def searched(times_us, weighed):
    events = [PhaseTimed(phase="baselines", seconds=40, gpu_s=30.0), PhaseTimed(phase="measure", seconds=9, gpu_s=2.0)]
    events += [CandidateForecast(candidate=f"c{number}", promise=None) for number in range(weighed)]
    events += [
        CandidateJudged(
            candidate=f"c{number}", stage="measured", outcome="accepted", reason="", time_us=time_us, speedup=1
        )
        for number, time_us in enumerate(times_us)
    ]
    events.append(PhaseTimed(phase="certify", seconds=1, gpu_s=0.5))
    return [{"speedup": 100 / min(times_us), "events": events, "seconds": 50.0, "gpu_s": 32.5}]


@pytest.fixture
def contest(runs):
    runs.add("neither", searched([80, 70, 60, 50], 4), about={"starting_memory": "off"}, critic="off")
    runs.add("critic", searched([80, 40], 20), about={"starting_memory": "off"}, critic="on")
    runs.add("memory", searched([51, 80], 2), about={"starting_memory": "warm"}, critic="off")
    runs.add("another search", searched([10], 1), about={"starting_memory": "off"}, search="random")
    runs.add("a plain loop", searched([10], 0), about={"starting_memory": "off", "agent": "plain"}, critic="off")
    return runs


def test_each_part_is_set_against_the_run_that_lacks_only_it(contest):
    def report(differ):
        return "\n".join(ablation.report("it", ablation.pairs(read_runs(contest.made), differ)))

    critic, memory = report(ablation.differs_in_critic), report(ablation.differs_in_memory)
    assert (
        "| without it | 4.00 | 4.00 | 2.00 | 9.00 | 5.00 |\n| with it | 20.00 | 2.00 | 2.00 | 9.00 | 2.00 |" in critic
    )
    assert "speed: 1.250\n- candidates weighed: 5.000" in critic
    assert "speed: 0.980" in memory and "within 3%: 0.250" in memory


def test_the_forecasts_of_the_runs_with_the_critic_are_scored(runs):
    sure_win = CandidateForecast(candidate="c1", promise=1, against_us=80, probabilities=[0] * 8 + [1])
    (task,) = searched([80, 80], 1)
    runs.add("off", [task], critic="off")
    runs.add("on", [task | {"events": [sure_win, *task["events"]]}], critic="on")
    lines = ablation.report("it", ablation.pairs(read_runs(runs.made), ablation.differs_in_critic))
    assert "With it, 1 forecasts had a calibration error of 1.000, and 1.000 for a win." in lines


def test_device_time_leaves_out_the_baselines(contest):
    assert contest.rows()["neither"].gpu_s == 2.5
