"""What a backward pass and a bound on memory change in a search."""

import pytest

from hotloop.display.run import result_view


def shown(result):
    return "\n".join(str(part) for part in result_view(result).renderables)


@pytest.mark.parametrize(("bound", "time_us"), [(None, 20), ("0.5x", 40), ("30MiB", 60)])
def test_the_fastest_kernel_that_fits_wins(world, bound, time_us):
    world.offer(a=["us=20 mib=90", "us=40 mib=50"], b=["us=60 mib=10"])
    result = world.search(max_memory=bound)
    assert (result.status, result.time_us, result.baseline_peak_bytes) == ("improved", time_us, 100 << 20)
    assert "against 100.0 MiB for compile" in shown(result) and "Training will not use" in shown(result)


def test_the_result_says_when_no_kernel_fits(world):
    world.offer(a=["us=20 mib=90", "us=40 mib=60"])
    result = world.search(max_memory="0.5x")
    assert (result.status, result.kernel) == ("kept_baseline", None)
    assert result.reason == "no kernel fits --max-memory, which is 50.0 MiB: the smallest takes 60.0 MiB"
    assert world.search().time_us == 20  # memory does not hold the bound against them


def test_backward_times_are_kept_apart(world):
    world.offer(a=["us=20"])
    forward, backward = world.search(), world.search(backward=True)
    assert (forward.backward, backward.backward) == (False, True)
    assert backward.hardware == f"{forward.hardware}, forward plus backward"
    assert len({row["hardware"] for row in world.memory.measurements()}) == 2
    assert "Training will not use" not in shown(backward)


def test_a_model_is_not_asked_for_a_kernel_that_must_train(world):
    world.offer(a=["us=20"])
    with pytest.warns(RuntimeWarning, match="the model is not asked"):
        result = world.search(backward=True, model="files")
    assert (result.status, result.prompts) == ("improved", [])
