"""Layers that multiply in int8.

Each takes its input's range from the image at hand, so nothing is calibrated and no result depends
on another image. Weights have a scale for each output channel. Between layers, maps are
bf16 where the CPU is fast at it, and else fp32.
"""

import math
from functools import cache

import torch
from torch import Tensor, nn

from model.cpu import winograd
from model.speedups.fusion import FusedConv

# By the type of the maps. In narrower layers, quantizing the input costs what int8 would save.
MIN_CHANNELS = {torch.float32: 64, torch.bfloat16: 128}
_ROUNDER = 1.5 * 2**23  # adding it leaves a float's nearest integer in its low bits
_CHUNK = 1 << 17  # floats quantized at a time, so that the intermediate stays in the cache


def quantized(fused: FusedConv) -> nn.Module:
    """The layer in int8, if that is faster. It must then see one image at a time."""
    conv, dtype = fused.conv, fused.conv.weight.dtype
    if conv.groups > 1 or min(conv.in_channels, conv.out_channels) < MIN_CHANNELS[dtype]:
        return fused
    # Winograd is three times as fast as the direct sum. int8 beats that only as VNNI against fp32.
    if winograd.suits(conv) and (dtype == torch.bfloat16 or not has_dot_product()):
        return fused
    return Int8Conv(conv.weight, conv.bias, conv.stride, conv.padding, relu=fused.relu)


class Int8Conv(nn.Module):
    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        stride: tuple[int, ...] = (1, 1),
        padding: tuple[int, ...] | str = (0, 0),
        *,
        relu: bool = False,
        levels: int | None = None,
    ) -> None:
        super().__init__()
        levels = levels or (127 if has_dot_product() else 63)
        self.geometry = (stride, padding, (1, 1), 1)
        self.activation = "relu" if relu else "none"
        self.bias = None if bias is None else bias.float()
        weight = weight.float()
        self.scales = weight.abs().amax((1, 2, 3)).clamp(min=1e-20) / levels
        self.zeros = torch.zeros(len(weight), dtype=torch.int64)
        self.weight = (weight / self.scales.view(-1, 1, 1, 1)).round().to(torch.int8).contiguous()

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        ops = torch.ops.onednn
        to_float = (self.bias, *self.geometry, 1.0, 0, x.dtype)
        x, scale, zero = quantize(x)
        if not self.weight.is_mkldnn:  # the best layout depends on the input
            packing = (self.scales, scale, zero, *self.geometry, x.shape)
            self.weight = ops.qconv_prepack(self.weight, *packing)
        operands = (x, scale, zero, self.weight, self.scales, self.zeros)
        if residual is None:
            return ops.qconv_pointwise(*operands, *to_float, self.activation, [], "")
        residual = residual.contiguous(memory_format=torch.channels_last)
        return ops.qconv2d_pointwise.binary(
            *operands, residual, *to_float, 1.0, 0, "sum", 1.0, self.activation, [], ""
        )


def quantize(x: Tensor) -> tuple[Tensor, float, int]:
    """Channels-last uint8 `q`, `scale` and `zero`, such that `x ≈ (q - zero) * scale`."""
    pixels = x.permute(0, 2, 3, 1).contiguous()
    low, high = map(float, pixels.aminmax())
    low, high = min(low, 0), max(high, 0)
    # One level is spare, so that rounding `zero` cannot push a value out of range.
    scale = max(high - low, 1e-20) / 254
    zero = math.ceil(-low / scale)
    offset = torch.tensor(_ROUNDER + zero)
    q = torch.empty_like(pixels, dtype=torch.uint8)
    for source, target in zip(*(t.view(-1).split(_CHUNK) for t in (pixels, q)), strict=True):
        target.copy_(torch.add(offset, source.float(), alpha=1 / scale).view(torch.int32))
    return q.permute(0, 3, 1, 2), scale, zero


@cache
def has_dot_product() -> bool:
    """Whether oneDNN sums int8 products in 32 bits (VNNI, AMX). Else weights must fit in 7 bits.

    Tried rather than read off the CPU, because oneDNN can be told to use less than is there.
    """
    conv = Int8Conv(torch.ones(64, 64, 1, 1), None, levels=127)
    return abs(float(conv(torch.ones(1, 64, 16, 16)).mean()) - 64) < 0.01
