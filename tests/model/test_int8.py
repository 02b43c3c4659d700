from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from model import Detector, PrecisionError
from model.cpu.int8 import Int8Conv, quantize
from tests.support.oracle import scene


@pytest.mark.parametrize(("low", "high"), [(0, 7), (-3, 5), (-9, -1), (2, 3), (0, 0), (-1e-9, 1)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_quantizing_is_off_by_at_most_half_a_level(low, high, dtype):
    torch.manual_seed(0)
    x = (torch.rand(1, 64, 50, 51) * (high - low) + low).to(dtype)
    q, scale, zero = quantize(x)
    assert ((q.float() - zero) * scale - x).abs().max() <= 0.501 * scale
    assert scale <= (max(high, 0) - min(low, 0)) / 254 + 1e-12


@pytest.mark.parametrize(
    ("size", "stride", "with_residual"), [(1, 1, True), (3, 2, False), (3, 1, True)]
)
def test_convolution_is_within_two_percent(size, stride, with_residual):
    torch.manual_seed(0)
    weight, bias, padding = torch.randn(96, 64, size, size), torch.randn(96), (size // 2,) * 2
    conv = Int8Conv(weight, bias, (stride, stride), padding, relu=True)
    for height in (20, 33):  # weights are packed for the first shape only
        x = torch.rand(1, 64, height, 24) - 0.2
        expected = F.conv2d(x, weight, bias, stride, padding)
        residual = torch.randn_like(expected) if with_residual else None
        expected = (expected + residual if with_residual else expected).relu()
        assert (conv(x, residual) - expected).norm() < 0.02 * expected.norm()


def test_results_depend_on_no_other_image(twins):
    dull, vivid = scene(64, 96) // 4, scene(64, 96, seed=1)
    first, second = (Detector(twins[1], device="cpu", precision="int8") for _ in range(2))
    alone = first(dull)
    beside = second.run(second.transform.batch([vivid, dull]))
    assert len(alone) == beside.counts[1] > 0
    np.testing.assert_array_equal(alone.boxes, beside.boxes[1, : len(alone)])


def test_refuses_weights_that_it_ruins(twins):
    # One huge channel that nothing reads: harmless in fp32, but it takes all of int8's range.
    weights = {key: value.clone() for key, value in twins[1].weights.items()}
    weights["roi_heads.box_head.fc6.bias"][0] = 1e5
    weights["roi_heads.box_head.fc7.weight"][:, 0] = 0
    detector = Detector(replace(twins[1], weights=weights), device="cpu", precision="int8")
    for _ in range(2):  # and it goes on refusing
        with pytest.raises(PrecisionError, match="use --precision auto"):
            detector(scene(64, 96))
