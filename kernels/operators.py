"""The two operators that the model uses: their contracts, and their registration with torch.

They are registered piece by piece because `torch.library.custom_op` imports the compiler at its
first call, which would cost every worker seconds.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kernels.cpu import nms as cpu_nms
from kernels.cpu import roi_align as cpu_roi_align
from kernels.cuda import nms as cuda_nms
from kernels.cuda import roi_align as cuda_roi_align


def grouped_nms(
    boxes: Tensor, scores: Tensor, groups: Tensor, iou_threshold: float, max_kept: int
) -> tuple[Tensor, Tensor]:
    """Greedy NMS within each group of each image, up to the `max_kept` best survivors.

    Takes `boxes` [B, N, 4] as x1, y1, x2, y2, `scores` [B, N], where -inf or NaN marks no
    candidate, and integer `groups` [B, N]. A box is dropped when its IoU with a better survivor
    of its group is over the threshold; of equal scores the lower index is the better.

    Returns `indices` [B, max_kept], best first and padded with 0, and `counts` [B].
    """
    if scores.ndim != 2 or boxes.shape != (*scores.shape, 4) or groups.shape != scores.shape:
        raise ValueError(
            "expected boxes [B, N, 4], scores [B, N] and groups [B, N], "
            f"got {list(boxes.shape)}, {list(scores.shape)} and {list(groups.shape)}"
        )
    if not 0 <= max_kept <= 2**30 or scores.shape[1] > 2**30:
        raise ValueError(f"N and max_kept must be 0 to 2**30, got {scores.shape[1]} and {max_kept}")
    _require_one_device(boxes, scores, groups)
    if boxes.dtype != torch.float64:  # round it as IoU is rounded, so that 3/10 is not over 0.3
        iou_threshold = float(np.float32(iou_threshold))
    return torch.ops.rayrcnn.grouped_nms(
        widened(boxes), widened(scores), groups.long(), iou_threshold, max_kept
    )


def multilevel_roi_align(
    features: Sequence[Tensor],
    rois: Tensor,
    levels: Tensor,
    scales: Sequence[float],
    output_size: Sequence[int],
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    """RoIAlign, with each RoI read from the map of its own level.

    Takes `features`, each [B, C, H, W] and fastest channels-last, with one of `scales` each;
    `rois` [K, 5] as image, x1, y1, x2, y2; and `levels` [K], positions in `features`.

    Returns [K, C, *output_size], channels-last, in the features' dtype and differentiable in them.
    A RoI that is not finite, or whose image or level does not exist, gives zeros.
    """
    shapes = [list(feature.shape) for feature in features]
    if not shapes or any(len(s) != 4 or s[:2] != shapes[0][:2] or 0 in s[1:] for s in shapes):
        raise ValueError(f"expected maps [B, C, H, W] that agree in B and C, got {shapes}")
    if any(f.dtype != features[0].dtype or not f.is_floating_point() for f in features):
        raise ValueError(f"expected maps of one float dtype, got {[f.dtype for f in features]}")
    if len(features) > cuda_roi_align.MAX_LEVELS:
        raise ValueError(f"expected at most {cuda_roi_align.MAX_LEVELS} maps, got {len(features)}")
    if len(scales) != len(features):
        raise ValueError(f"got {len(scales)} scales for {len(features)} maps")
    if levels.ndim != 1 or rois.shape != (*levels.shape, 5):
        raise ValueError(
            f"expected rois [K, 5] and levels [K], got {list(rois.shape)} and {list(levels.shape)}"
        )
    if len(output_size) != 2 or min(output_size) < 1:
        raise ValueError(f"expected a positive height and width as output_size, got {output_size}")
    if (per_roi := shapes[0][1] * output_size[0] * output_size[1]) > 2**30:
        raise ValueError(f"one RoI's output may have at most 2**30 elements, got {per_roi}")
    _require_one_device(*features, rois, levels)
    return torch.ops.rayrcnn.multilevel_roi_align(
        list(features), widened(rois), levels.long(), scales, output_size, sampling_ratio, aligned
    )


def widened(values: Tensor) -> Tensor:
    """Geometry and scores never run in half precision, where a 300×300 box's area overflows."""
    return values.detach().to(torch.promote_types(values.dtype, torch.float32))


def _require_one_device(*tensors: Tensor) -> None:
    if len(devices := {str(tensor.device) for tensor in tensors}) > 1:
        raise ValueError(f"expected tensors on one device, got {' and '.join(sorted(devices))}")


def _fake_nms(
    boxes: Tensor, scores: Tensor, groups: Tensor, iou_threshold: float, max_kept: int
) -> tuple[Tensor, Tensor]:
    return groups.new_empty(boxes.shape[0], max_kept), groups.new_empty(boxes.shape[0])


def _fake_roi_align(
    features: list[Tensor], rois: Tensor, levels: Tensor, scales: Any, output_size: Any, *_: Any
) -> Tensor:
    channels = features[0].shape[1]
    return features[0].new_empty(rois.shape[0], *output_size, channels).permute(0, 3, 1, 2)


def _fake_roi_align_backward(
    grad: Tensor, rois: Tensor, levels: Tensor, batch: int, heights: Any, widths: Any, *_: Any
) -> list[Tensor]:
    sizes = zip(heights, widths, strict=True)
    return [grad.new_empty(batch, *size, grad.shape[1]).permute(0, 3, 1, 2) for size in sizes]


def _save_geometry(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    features, rois, levels, scales, _, sampling_ratio, aligned = inputs
    ctx.save_for_backward(rois, levels)
    heights, widths = ([feature.shape[axis] for feature in features] for axis in (2, 3))
    ctx.geometry = (features[0].shape[0], heights, widths, scales, sampling_ratio, aligned)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    grads = torch.ops.rayrcnn.multilevel_roi_align_backward(grad, *ctx.saved_tensors, *ctx.geometry)
    return grads, None, None, None, None, None, None


def _register(name: str, schema: str, *, cpu: Any, cuda: Any, fake: Any) -> None:
    torch.library.define(f"rayrcnn::{name}", schema)
    torch.library.impl(f"rayrcnn::{name}", "cpu", cpu)
    torch.library.impl(f"rayrcnn::{name}", "cuda", cuda)
    torch.library.register_fake(f"rayrcnn::{name}", fake)


_register(
    "grouped_nms",
    "(Tensor boxes, Tensor scores, Tensor groups, float iou_threshold, SymInt max_kept)"
    " -> (Tensor, Tensor)",
    cpu=cpu_nms.grouped_nms,
    cuda=cuda_nms.grouped_nms,
    fake=_fake_nms,
)
_register(
    "multilevel_roi_align",
    "(Tensor[] features, Tensor rois, Tensor levels, float[] scales, int[] output_size,"
    " int sampling_ratio, bool aligned) -> Tensor",
    cpu=cpu_roi_align.forward,
    cuda=cuda_roi_align.forward,
    fake=_fake_roi_align,
)
_register(
    "multilevel_roi_align_backward",
    "(Tensor grad, Tensor rois, Tensor levels, SymInt batch, SymInt[] heights, SymInt[] widths,"
    " float[] scales, int sampling_ratio, bool aligned) -> Tensor[]",
    cpu=cpu_roi_align.backward,
    cuda=cuda_roi_align.backward,
    fake=_fake_roi_align_backward,
)
torch.library.register_autograd(
    "rayrcnn::multilevel_roi_align", _differentiate, setup_context=_save_geometry
)
