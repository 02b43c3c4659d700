"""The operators under the names and signatures of `torchvision.ops`."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from kernels.operators import grouped_nms, multilevel_roi_align, widened


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """The indices of the `boxes` [N, 4] that greedy NMS keeps, best score first."""
    return batched_nms(boxes, scores, torch.zeros_like(scores, dtype=torch.int64), iou_threshold)


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """Like `nms`, but only boxes with equal `idxs` suppress each other."""
    if boxes.numel() == scores.numel() == 0:
        return boxes.new_empty(0, dtype=torch.int64)
    if scores.ndim != 1 or boxes.shape != (len(scores), 4) or idxs.shape != scores.shape:
        raise ValueError(
            "expected boxes [N, 4], scores [N] and idxs [N], "
            f"got {list(boxes.shape)}, {list(scores.shape)} and {list(idxs.shape)}"
        )
    # Every box is a candidate here, also at -inf or NaN: rank them, then pass them on as ties.
    order = scores.argsort(descending=True, stable=True)
    tied = torch.zeros(1, len(order), device=scores.device)
    kept, counts = grouped_nms(
        boxes[None, order], tied, idxs[None, order], iou_threshold, len(order)
    )
    return order[kept[0, : int(counts[0])]]


def roi_align(
    input: Tensor,
    boxes: Tensor | Sequence[Tensor],
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    """Pool `input` [B, C, H, W] into [K, C, *output_size].

    `boxes` is [K, 5] as image, x1, y1, x2, y2, or a list of [L, 4] with one tensor per image.
    """
    if not isinstance(boxes, Tensor):
        numbered = [pad(widened(each), (1, 0), value=image) for image, each in enumerate(boxes)]
        boxes = torch.cat(numbered) if numbered else input.new_empty(0, 5)
    if isinstance(output_size, int):
        output_size = (output_size, output_size)
    levels = boxes.new_zeros(len(boxes), dtype=torch.int64)
    return multilevel_roi_align(
        [input], boxes, levels, [spatial_scale], output_size, sampling_ratio, aligned
    ).contiguous()
