"""Convolution, bias, residual and ReLU as one cuDNN call."""

import torch
from torch import Tensor, nn

from model.speedups.fusion import FusedConv, apply_backend


class OverflowWatch:
    """cuDNN's ReLU may turn NaN into 0, so an overflow must be seen before it goes through one."""

    def __init__(self) -> None:
        self._sums: list[Tensor] = []

    def reset(self) -> None:
        self._sums.clear()

    def see(self, x: Tensor) -> None:
        # In fp32, a sum of fp16 values is finite exactly when all of them are.
        self._sums.append(x.sum((1, 2, 3), dtype=torch.float32))

    def confirm(self, finite: Tensor) -> Tensor:
        """The [B] flags `finite`, lowered for each image in which an overflow was seen."""
        if not self._sums:
            return finite
        sums = torch.cat([rows.view(len(finite), -1) for rows in self._sums], 1)
        return finite & sums.isfinite().all(1)


class CudnnConv(nn.Module):
    """What cuDNN fuses, and how, depends on its version, the card and the shape, so it is tried.

    The first call compares it with the plain layer, and in fp16 the first of each shape finds out
    whether NaN gets through. Only those calls wait for the GPU.
    """

    def __init__(self, plain: FusedConv, watch: OverflowWatch) -> None:
        super().__init__()
        self.plain = plain
        self.watch = watch
        self.works: bool | None = None
        self._swallows_nan: dict[torch.Size, bool] = {}

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if self.works is None:
            self.works = self._agrees(x, residual)
        if not self.works:
            return self.plain(x, residual)
        if x.dtype == torch.float16:
            if x.shape not in self._swallows_nan:
                poisoned = self._fused(torch.full_like(x, torch.nan), residual)
                self._swallows_nan[x.shape] = not poisoned.isnan().all()
            if self._swallows_nan[x.shape]:
                self.watch.see(x)
        return self._fused(x, residual)

    def _fused(self, x: Tensor, residual: Tensor | None) -> Tensor:
        conv = self.plain.conv
        layout = (conv.bias, conv.stride, conv.padding, conv.dilation, conv.groups)
        if residual is None:
            return torch.ops.aten.cudnn_convolution_relu(x, conv.weight, *layout)
        return torch.ops.aten.cudnn_convolution_add_relu(x, conv.weight, residual, 1, *layout)

    def _agrees(self, x: Tensor, residual: Tensor | None) -> bool:
        expected = self.plain(x, residual)
        # Torch hands cuDNN its unwritten output as a residual of weight 0. Leave NaN in the block
        # that it will get, in case that is read.
        torch.full_like(expected, torch.nan)
        try:
            found = self._fused(x, residual)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            return False
        return bool((found - expected).abs().max() <= 0.03 * expected.max())


def apply_cudnn_fusion(model: nn.Module, watch: OverflowWatch) -> None:
    """Fuse the dense layers that end in a ReLU and whose channels suit the tensor cores."""

    def convert(layer: FusedConv) -> nn.Module:
        conv = layer.conv
        aligned = conv.in_channels % 8 == 0 and conv.out_channels % 8 == 0
        return CudnnConv(layer, watch) if layer.relu and conv.groups == 1 and aligned else layer

    apply_backend(model, convert)
