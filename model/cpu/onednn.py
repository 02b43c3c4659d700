"""Convolutions that oneDNN runs in one pass with their bias, residual and ReLU."""

import torch
from torch import Tensor, nn


def supports(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return dtype == torch.float32


class OneDnnConv(nn.Module):
    """A `FusedConv` whose weights are put in oneDNN's layout once, as `torch.compile` would."""

    def __init__(self, conv: nn.Conv2d, *, relu: bool) -> None:
        super().__init__()
        self.geometry = (conv.padding, conv.stride, conv.dilation, conv.groups)
        self.activation = "relu" if relu else None
        self.weight: Tensor = conv.weight.data
        self.bias = conv.bias

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        ops = torch.ops.mkldnn
        x = x.contiguous(memory_format=torch.channels_last)
        if not self.weight.is_mkldnn:  # the best layout depends on the input
            self.weight = ops._reorder_convolution_weight(self.weight, *self.geometry, x.shape)
        conv = (x, self.weight, self.bias, *self.geometry)
        if residual is None:
            return ops._convolution_pointwise(*conv, self.activation or "none", [], None)
        return ops._convolution_pointwise_.binary(
            residual, *conv, "add", None, self.activation, [], None
        )
