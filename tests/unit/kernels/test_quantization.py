import pytest
import torch

from splitserve.kernels.formats.int8 import GROUP, Int8


@pytest.mark.parametrize("magnitude", [1e-30, 1.0, 1e30])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (3, GROUP), (2100, 2 * GROUP + 5)])
def test_each_weight_is_within_half_a_step_of_its_own_group(outputs, inputs, magnitude):
    weight = torch.randn(outputs, inputs, generator=torch.Generator().manual_seed(0)) * magnitude
    weight[:, 0] *= 1000
    errors = (Int8.of(weight).dequantize() - weight).abs()
    for group, error in zip(weight.split(GROUP, 1), errors.split(GROUP, 1), strict=True):
        assert (error.amax(1) <= 0.503 / 127 * group.abs().amax(1)).all()


def test_a_group_of_zeros_stays_zero():
    assert torch.equal(Int8.of(torch.zeros(2, 70)).dequantize(), torch.zeros(2, 70))
