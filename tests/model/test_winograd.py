import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from model.cpu import onednn, tiles, winograd


def assert_near(actual, expected):
    tolerance = 0.02 if actual.dtype == torch.bfloat16 else 1e-4
    assert (actual - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("m", [2, 4])
def test_bf16_holds_the_transforms_exactly(m):
    half, double = tiles.algorithm(m, torch.bfloat16), tiles.algorithm(m, torch.float64)
    assert half.inputs.values.double().equal(double.inputs.values)
    assert half.outputs.values.double().equal(double.outputs.values)


@pytest.mark.parametrize(
    ("dtype", "m"), [*((torch.float32, m) for m in tiles.POINTS), (torch.bfloat16, 4)]
)
@pytest.mark.parametrize("seed", range(8))
def test_equals_the_direct_sum(dtype, m, seed, monkeypatch):
    if not onednn.supports(dtype):
        pytest.skip(f"oneDNN has no {dtype} here")
    monkeypatch.setattr(tiles, "STRIP_TILES", 12)
    torch.manual_seed(seed)
    images, height, width = np.random.default_rng(seed).integers(1, [6, 9 if seed % 2 else 40, 20])
    x, weight, bias = torch.randn(images, 5, height, width), torch.randn(9, 5, 3, 3), torch.randn(9)
    residual = torch.randn(images, 9, height, width)

    filters = winograd.TiledFilters(weight.to(dtype), None, m)
    assert_near(filters.convolve(x.to(dtype)), F.conv2d(x, weight, padding=1))
    filters = winograd.TiledFilters(weight.to(dtype), bias.to(dtype), m)
    expected = (F.conv2d(x, weight, bias, padding=1) + residual).relu()
    assert_near(filters.convolve(x.to(dtype), residual.to(dtype), relu=True), expected)


@pytest.mark.parametrize("shape", [(2, 64, 29, 40), (40, 64, 7, 7)])
def test_gradients_equal_the_direct_sums(shape):
    torch.manual_seed(0)
    direct = nn.Sequential(nn.Conv2d(64, 72, 3, padding=1), nn.SiLU(inplace=True))
    fast = copy.deepcopy(direct)
    winograd.apply_trainable_winograd(fast)
    x = torch.randn(shape, requires_grad=True)
    assert "_Convolution" in fast[0](x).grad_fn.name()
    assert fast.state_dict().keys() == direct.state_dict().keys()

    actual, expected = (
        torch.autograd.grad(net(x).square().sum(), [x, *net.parameters()]) for net in (fast, direct)
    )
    for pair in zip(actual, expected, strict=True):
        assert_near(*pair)
