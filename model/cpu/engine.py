"""Inference on the CPU."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from model.cpu import int8, onednn, winograd
from model.cpu.pointwise import apply_pointwise_linears
from model.engine import inference_model
from model.precision import choose_precision, input_dtype
from model.roi_heads import BatchDetections
from model.rpn import Proposals
from model.speedups.fusion import FusedConv, apply_backend
from model.transform import ImageBatch
from model.weights.checkpoint import Checkpoint

PROPOSAL_STEP = 32  # each new shape costs oneDNN some set-up


class CpuEngine:
    batch_size = 1  # one image already fills a core, and more spill out of its caches

    def __init__(
        self, checkpoint: Checkpoint, *, precision: str, score_threshold: float, brief: bool = False
    ) -> None:
        """A `brief` one sees too few images to repay the time and memory of Winograd's filters."""
        for_maps = choose_precision("auto", "cpu") if precision == "int8" else precision
        self.dtype = input_dtype(for_maps)
        self.score_threshold = score_threshold
        self.model = inference_model(checkpoint, self.dtype)
        apply_pointwise_linears(self.model.roi_heads.box_head)
        if precision == "int8":
            apply_backend(self.model, int8.quantized)
        apply_backend(self.model, direct_conv if brief else fastest_conv)
        self.model.rpn.register_forward_hook(_drop_padding)

    def stream(self, batches: Iterable[ImageBatch]) -> Iterator[BatchDetections]:
        return map(self._detect, batches)

    @torch.inference_mode()
    def _detect(self, batch: ImageBatch) -> BatchDetections:
        batch = batch._replace(pixels=batch.pixels.to(self.dtype))
        singles = (batch.select(slice(i, i + 1)) for i in range(len(batch.pixels)))
        found = [self.model.detect(single, self.score_threshold) for single in singles]
        return BatchDetections(*map(torch.cat, zip(*found, strict=True)))


def fastest_conv(fused: FusedConv) -> nn.Module:
    if winograd.suits(fused.conv):
        return winograd.WinogradConv(fused.conv, relu=fused.relu)
    return direct_conv(fused)


def direct_conv(fused: FusedConv) -> nn.Module:
    dtype = fused.conv.weight.dtype
    if onednn.supports(dtype):
        return onednn.OneDnnConv(fused.conv, relu=fused.relu)
    return fused if dtype == torch.float32 else Widened(fused)


class Widened(nn.Module):
    """A half-precision layer that multiplies in fp32. torch's own fallback is 50 times slower."""

    def __init__(self, fused: FusedConv) -> None:
        super().__init__()
        self.in_fp32 = fastest_conv(FusedConv(fused.conv.float(), relu=False))
        self.relu = fused.relu  # oneDNN's would turn the NaN of an overflow into 0

    def forward(self, *inputs: Tensor) -> Tensor:
        y = self.in_fp32(*(x.float() for x in inputs)).to(inputs[0].dtype)
        return y.relu_() if self.relu else y


def _drop_padding(rpn: nn.Module, inputs: object, proposals: Proposals) -> Proposals:
    """A CPU gains nothing from fixed shapes, and some presets keep few proposals."""
    needed = int(proposals.counts.max()) // PROPOSAL_STEP + 1
    return proposals._replace(boxes=proposals.boxes[:, : needed * PROPOSAL_STEP])
