"""Grouped NMS on the CPU: torchvision's routine, on no more candidates than the answer needs."""

import torch
from torch import Tensor


def grouped_nms(
    boxes: Tensor, scores: Tensor, groups: Tensor, iou_threshold: float, max_kept: int
) -> tuple[Tensor, Tensor]:
    indices = torch.zeros(len(boxes), max_kept, dtype=torch.int64)
    counts = torch.zeros(len(boxes), dtype=torch.int64)
    for image in range(len(boxes)):
        candidates = (scores[image] > -torch.inf).nonzero()[:, 0]
        ranked = candidates[scores[image, candidates].argsort(descending=True, stable=True)]
        # A box's fate depends only on better boxes, so any prefix of the ranking is decided
        # exactly. Lengthen it until it holds enough survivors.
        length = 3 * max_kept
        while True:
            best = ranked[:length]
            kept = best[_survives(boxes[image, best], groups[image, best], iou_threshold)]
            if len(kept) >= max_kept or length >= len(ranked):
                break
            length *= 4
        counts[image] = count = min(len(kept), max_kept)
        indices[image, :count] = kept[:count]
    return indices, counts


def _survives(boxes: Tensor, groups: Tensor, iou_threshold: float) -> Tensor:
    """Which of `boxes`, given best first, greedy NMS keeps within each group."""
    from torchvision.ops import nms  # seconds to import, and only a detector gets here

    survives = torch.zeros(len(boxes), dtype=torch.bool)
    sorted_groups, order = groups.sort(stable=True)
    sizes = sorted_groups.unique_consecutive(return_counts=True)[1].tolist()
    for members in order.split(sizes):
        tied = boxes.new_zeros(len(members))  # the lower index wins a tie
        survives[members[nms(boxes[members], tied, iou_threshold)]] = True
    return survives
