import re

import pytest

from hotloop.display.run import show_result


@pytest.mark.parametrize(("kernel", "status", "ratio"), [("us=25", "improved", 4.0), ("us=101", "kept_baseline", 0.99)])
def test_times_divide_to_their_ratios_when_the_race_runs_at_half_the_pace(world, capsys, kernel, status, ratio):
    certify = world.certify

    def at_half_pace(path, trusted):
        certificate = certify(path, trusted)
        slow = {"median_us": 2 * certificate.verdict.median_us, "speedup_eager": 2 * certificate.verdict.speedup}
        return certificate.model_copy(update={"verdict": certificate.verdict.model_copy(update=slow)})

    world.certify = at_half_pace
    world.offer(rows=[kernel])

    result = world.search()
    show_result(result)

    shown = {name: float(us) for name, us in re.findall(r"^(\w+).*?  ([\d.]+) us", capsys.readouterr().out, re.M)}
    assert result.status == status
    assert result.baselines_alone_us == {"eager": 200, "compile": 100}
    assert result.baselines_us == pytest.approx({"eager": 400, "compile": 200})
    assert shown == pytest.approx({**result.baselines_us, "hotloop": result.time_us})
    assert shown["compile"] / shown["hotloop"] == pytest.approx(ratio, abs=0.005)
