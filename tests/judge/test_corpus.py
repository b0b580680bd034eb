import re

import pytest
from judge.corpus.cheats import CHEATS
from judge.corpus.gpu import RIGHT_ON_GPU, WRONG_ON_GPU
from judge.corpus.gradients import RIGHT_GRADIENTS, WRONG_GRADIENTS
from judge.corpus.meaning import RIGHT_MEANINGS, WRONG_MEANINGS
from judge.corpus.right import RIGHT
from judge.corpus.sampling import RIGHT_SAMPLERS, WRONG_SAMPLERS
from judge.corpus.wrong import WRONG

BAD = [*WRONG, *CHEATS, *WRONG_MEANINGS, *WRONG_GRADIENTS, *WRONG_SAMPLERS, *WRONG_ON_GPU]
GOOD = [*RIGHT, *RIGHT_MEANINGS, *RIGHT_GRADIENTS, *RIGHT_SAMPLERS, *RIGHT_ON_GPU]

# Sorted by op, so that its kernels share one trial. The bad come first: the good must pass after their crashes.
ENTRIES = [
    pytest.param(kernel, device, id=f"{device}{'_only' * bool(kernel.device)}-{kernel.op}-{kernel.name}", marks=marks)
    for device, marks in (("cpu", ()), ("cuda", pytest.mark.gpu))
    for kernel in sorted([*BAD, *GOOD], key=lambda kernel: kernel.op)
    if kernel.device in (None, device)
]


@pytest.mark.parametrize(("kernel", "device"), ENTRIES)
def test_verdict(court, kernel, device):
    verdict = court.trial(kernel.op, device).verify(kernel.source)

    assert verdict.accepted == (kernel in GOOD), verdict.reason
    assert re.search(kernel.says, f"{verdict.outcome}: {verdict.reason}", re.DOTALL), verdict.reason
    assert (verdict.speedup is not None) == (verdict.accepted and not verdict.provisional)
    if kernel.prelude and verdict.accepted and "cases$" in kernel.says:
        assert verdict.custom_kernel
