import pytest
import torch
from whole_models import Stack, regions_of

from hotloop.tools.models.check import reference, sound_regions


class WrongGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient * 1.001)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [(lambda y: y * 1.001, "errs by"), (WrongGradient.apply, "the gradient of"), (lambda y: y[:1], "errs by|fails")],
)
def test_only_the_region_that_spoils_the_model_is_given_back(spoil, cause, tmp_path):
    torch.manual_seed(0)
    call, regions = regions_of(Stack(width=32, rate=0.25), tmp_path, torch.randn(4, 32), backward=True)
    assert sound_regions(call, regions, "match", reference) == (regions, {})
    culprit = max(regions, key=lambda region: len(region.source))

    def load(region):
        own = reference(region)
        return (lambda *inputs: [*map(spoil, own(*inputs))]) if region is culprit else own

    kept, given_back = sound_regions(call, regions, "match", load)
    assert kept == [each for each in regions if each is not culprit]
    assert any(part in given_back[culprit.key] for part in cause.split("|"))
