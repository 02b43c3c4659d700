"""3×3 convolutions in fp32 with three to five times fewer multiplications, forward and backward.

Winograd's algorithm turns the convolution into one matrix product for each position in a tile.
It differs from the direct sum by rounding, about 1e-5 of the output's size.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from model.cpu.tiles import algorithm, from_tiles, strips, to_tiles

MIN_CHANNELS = 64  # with fewer, the transforms cost more than the products save
MAX_FILTER_BYTES = 40 << 20  # larger transformed filters are read from memory slower than used


def suits(conv: nn.Conv2d) -> bool:
    return (
        (conv.kernel_size, conv.padding) == ((3, 3), (1, 1))
        and (conv.stride, conv.dilation, conv.groups) == ((1, 1), (1, 1), 1)
        and min(conv.in_channels, conv.out_channels) >= MIN_CHANNELS
    )


def choose_tile(weight: Tensor, height: int, width: int) -> int:
    """A 7×7 RoI is one tile. Maps take the largest tile that their filters allow."""
    pairs = weight.shape[0] * weight.shape[1]
    wanted = 7 if (height, width) == (7, 7) else 6
    return next((m for m in (wanted, 4) if 4 * pairs * (m + 2) ** 2 <= MAX_FILTER_BYTES), 2)


def transform_filters(weight: Tensor, m: int) -> Tensor:
    """[K, C, 3, 3] to [n*n, C, K]."""
    taps = weight.permute(2, 3, 1, 0).reshape(9, -1)
    return (algorithm(m).filters @ taps).view(-1, weight.shape[1], weight.shape[0])


def convolve(
    x: Tensor,
    filters: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    relu: bool = False,
) -> Tensor:
    """`relu(conv(x) + residual)` with transformed `filters`. Overwrites `residual`."""
    m = math.isqrt(len(filters)) - 2
    inputs, _, outputs = algorithm(m)
    x = _channels_last(x)
    y = (
        x.new_empty(*x.shape[:3], filters.shape[2])
        if residual is None
        else _channels_last(residual)
    )
    for strip in strips(x.shape, m):
        tiles = to_tiles(x, strip, inputs) @ filters
        if bias is not None:
            tiles[0] += bias  # the value at point 1 reaches every output with weight 1
        from_tiles(tiles, y, strip, outputs, add=residual is not None)
        if relu:
            y[strip.images, strip.tile_rows.start * m : strip.tile_rows.stop * m].relu_()
    return y.permute(0, 3, 1, 2)


class WinogradConv(nn.Module):
    """A `FusedConv` whose filters are transformed once."""

    def __init__(self, conv: nn.Conv2d, *, relu: bool) -> None:
        super().__init__()
        self.conv = conv
        self.relu = relu
        self.filters: dict[int, Tensor] = {}

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        m = choose_tile(self.conv.weight, *x.shape[2:])
        if m not in self.filters:
            self.filters[m] = transform_filters(self.conv.weight, m)
        return convolve(x, self.filters[m], self.conv.bias, residual, relu=self.relu)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.m = choose_tile(weight, *x.shape[2:])
        # Detached, since autograd forbids a ReLU in place on a view made in here.
        return convolve(x, transform_filters(weight, ctx.m), bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad
        grad = grad.contiguous(memory_format=torch.channels_last)
        mirrored = weight.flip(2, 3).transpose(0, 1)
        return (
            convolve(grad, transform_filters(mirrored, ctx.m)) if for_x else None,
            _weight_gradient(x, grad, ctx.m) if for_weight else None,
            _channels_last(grad).sum((0, 1, 2)) if for_bias else None,
        )


def _weight_gradient(x: Tensor, grad: Tensor, m: int) -> Tensor:
    inputs, filters, outputs = algorithm(m)
    x, grad = _channels_last(x), _channels_last(grad)
    total = x.new_zeros(len(filters), grad.shape[3], x.shape[3])  # [n*n, K, C]
    for strip in strips(x.shape, m):
        total.baddbmm_(to_tiles(grad, strip, outputs).mT, to_tiles(x, strip, inputs))
    taps = (filters.T @ total.flatten(1)).view(3, 3, *total.shape[1:])
    return taps.permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)


class _TrainableConv(nn.Conv2d):
    def _conv_forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        tiles = x.numel() // x.shape[1] // choose_tile(weight, *x.shape[2:]) ** 2
        # Filters change at every step, and transforming them pays only over enough tiles.
        if tiles < 32 or not x.is_cpu or torch.is_autocast_enabled("cpu"):
            return super()._conv_forward(x, weight, bias)
        return _Convolution.apply(x, weight, bias)


def apply_trainable_winograd(model: nn.Module) -> None:
    """Speed up fp32 training on the CPU. Parameters and state-dict keys stay as they are."""
    for layer in model.modules():
        if type(layer) is nn.Conv2d and suits(layer):
            layer.__class__ = _TrainableConv


def _channels_last(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).contiguous()
