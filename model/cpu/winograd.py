"""3×3 convolutions with three to five times fewer multiplications, forward and backward.

Winograd's algorithm turns the convolution into one matrix product for each position in a tile.
It differs from the direct sum by rounding, which larger tiles amplify: 1e-5 of the output's size
in fp32, and 1.3% in bf16, where the direct sum has 0.3%.
"""

from typing import Any

import torch
from torch import Tensor, nn

from model.cpu import onednn
from model.cpu.pointwise import OverRows, pointwise_conv
from model.cpu.tiles import algorithm, from_tiles, strips, to_tiles

MIN_CHANNELS = 64  # with fewer, the transforms cost more than the products save
MAX_FILTER_BYTES = 40 << 20  # larger transformed filters are read from memory slower than used


def suits(conv: nn.Conv2d) -> bool:
    dtype = conv.weight.dtype
    return (
        (conv.kernel_size, conv.padding) == ((3, 3), (1, 1))
        and (conv.stride, conv.dilation, conv.groups) == ((1, 1), (1, 1), 1)
        and min(conv.in_channels, conv.out_channels) >= MIN_CHANNELS
        and onednn.supports(dtype)
        # AMX multiplies bf16 so fast that there is little left to save.
        and not (dtype == torch.bfloat16 and torch.cpu._is_amx_tile_supported())
    )


def choose_tile(weight: Tensor, height: int, width: int) -> int:
    """The largest tile that the filters' size and type allow. In fp32 a 7×7 RoI is one tile."""
    wanted = 4 if weight.dtype == torch.bfloat16 else 7 if (height, width) == (7, 7) else 6
    per_position = weight.nbytes // 9
    return next((m for m in (wanted, 4) if per_position * (m + 2) ** 2 <= MAX_FILTER_BYTES), 2)


class TiledFilters:
    """One convolution's weight and bias, transformed for m×m tiles."""

    def __init__(self, weight: Tensor, bias: Tensor | None, m: int) -> None:
        self.m, self.channels = m, len(weight)
        self.inputs, filters, self.outputs, ones = algorithm(m, weight.dtype)
        taps = weight.permute(2, 3, 0, 1).reshape(9, -1).float()
        products = pointwise_conv(
            (filters @ taps).view(-1, weight.shape[1]).to(weight.dtype),  # [n*n*K, C]
            None if bias is None else ones.outer(bias.float()).flatten().to(weight.dtype),
            groups=len(filters),
        )
        self.multiply = OverRows(onednn.OneDnnConv(products, relu=False))

    def convolve(self, x: Tensor, residual: Tensor | None = None, *, relu: bool = False) -> Tensor:
        """`relu(conv(x) + residual)`. Overwrites `residual`."""
        x = _channels_last(x)
        shape = *x.shape[:3], self.channels
        y = x.new_empty(shape) if residual is None else _channels_last(residual)
        for strip in strips(x.shape, self.m):
            target = y[strip.images, strip.rows.start : strip.rows.stop]
            tiles = self.multiply(to_tiles(x, strip, self.inputs).flatten(1))
            pixels = from_tiles(tiles.view(-1, self.channels), target.shape, self.outputs)
            if residual is not None:
                pixels += target
            torch.clamp_min(pixels, 0 if relu else -torch.inf, out=target)
        return y.permute(0, 3, 1, 2)


class WinogradConv(nn.Module):
    """A `FusedConv` whose filters are transformed once."""

    def __init__(self, conv: nn.Conv2d, *, relu: bool) -> None:
        super().__init__()
        self.conv = conv
        self.relu = relu
        self.filters: dict[int, TiledFilters] = {}

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        m = choose_tile(self.conv.weight, *x.shape[2:])
        if m not in self.filters:
            self.filters[m] = TiledFilters(self.conv.weight, self.conv.bias, m)
        return self.filters[m].convolve(x, residual, relu=self.relu)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.m = choose_tile(weight, *x.shape[2:])
        # Detached, since autograd forbids a ReLU in place on a view made in here.
        return TiledFilters(weight, bias, ctx.m).convolve(x).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad
        grad = grad.contiguous(memory_format=torch.channels_last)
        mirrored = weight.flip(2, 3).transpose(0, 1)
        return (
            TiledFilters(mirrored, None, ctx.m).convolve(grad) if for_x else None,
            _weight_gradient(x, grad, ctx.m) if for_weight else None,
            _channels_last(grad).sum((0, 1, 2)) if for_bias else None,
        )


def _weight_gradient(x: Tensor, grad: Tensor, m: int) -> Tensor:
    inputs, filters, outputs, _ = algorithm(m, x.dtype)
    x, grad = _channels_last(x), _channels_last(grad)
    total = x.new_zeros(len(filters), grad.shape[3], x.shape[3])  # [n*n, K, C]
    for strip in strips(x.shape, m):
        grads, values = to_tiles(grad, strip, outputs), to_tiles(x, strip, inputs)
        total.baddbmm_(grads.permute(1, 2, 0), values.transpose(0, 1))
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
