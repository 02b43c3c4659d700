"""Convolutions that oneDNN runs in one pass with their bias, residual and ReLU."""

import torch
from torch import Tensor, nn


def supports(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return dtype == torch.float32


class PackedWeight:
    """A convolution's weight in each layout that oneDNN has asked for.

    The layout depends on the input's shape. Given another, oneDNN converts it in every call,
    which can take a hundred times as long as the convolution.
    """

    def __init__(self, weight: Tensor, geometry: tuple[object, ...]) -> None:
        self.shape, self._source, self._geometry = weight.shape, weight, geometry
        self._by_layout: dict[bytes, Tensor] = {}
        self._by_input: dict[torch.Size, Tensor] = {}

    def for_input(self, shape: torch.Size) -> Tensor:
        if shape not in self._by_input:
            ops, plain = torch.ops.mkldnn, self._source.to_dense().reshape(self.shape)
            packed = ops._reorder_convolution_weight(plain, *self._geometry, shape)
            layout = ops._get_mkldnn_serialized_md(packed).numpy().tobytes()
            self._by_input[shape] = self._by_layout.setdefault(layout, packed)
            self._source = next(iter(self._by_layout.values()))  # frees the plain one
        return self._by_input[shape]


class OneDnnConv(nn.Module):
    """A `FusedConv` whose weights are packed ahead, as `torch.compile` would."""

    def __init__(self, conv: nn.Conv2d, *, relu: bool) -> None:
        super().__init__()
        self.geometry = (conv.padding, conv.stride, conv.dilation, conv.groups)
        self.activation = "relu" if relu else None
        self.weight = PackedWeight(conv.weight.data, self.geometry)
        self.bias = conv.bias

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        ops = torch.ops.mkldnn
        x = x.contiguous(memory_format=torch.channels_last)
        conv = (x, self.weight.for_input(x.shape), self.bias, *self.geometry)
        if residual is None:
            return ops._convolution_pointwise(*conv, self.activation or "none", [], None)
        return ops._convolution_pointwise_.binary(
            residual, *conv, "add", None, self.activation, [], None
        )
