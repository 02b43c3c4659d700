"""Which truth, if any, each anchor or proposal should learn.

Shapes:
    B  images in the batch
    G  labelled boxes of an image, padded
    N  candidates: anchors or proposals
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

BACKGROUND = 0
IGNORED = -1
_PAIRS_AT_ONCE = 1 << 24  # bounds the memory that a crowded image takes


class Targets(NamedTuple):
    """The labels of a batch. Padding is an empty box of class BACKGROUND, and G is at least 1."""

    boxes: Tensor  # [B, G, 4] on the canvas
    classes: Tensor  # [B, G] 1-based, or IGNORED for a crowd or a difficult object
    seeds: Tensor  # [B], which alone decide an image's random samples


class Matches(NamedTuple):
    truths: Tensor  # [B, N] position in the targets, meaningful where there is a class
    classes: Tensor  # [B, N] the truth's class, BACKGROUND or IGNORED


@dataclass(frozen=True, kw_only=True)
class Matcher:
    object_from: float  # IoU
    background_below: float
    keep_best: bool  # a truth's best candidates count as objects however poor they are

    def __call__(self, candidates: Tensor, targets: Targets) -> Matches:
        """Match [B, N, 4] candidates, or [1, N, 4] that all images share."""
        shape = (len(targets.boxes), candidates.shape[1])
        corners = candidates.permute(2, 0, 1).contiguous()[:, :, None]  # [4, B, 1, N]
        areas = _area(corners)
        best, covered = candidates.new_zeros(2, *shape)
        truths = torch.zeros_like(best, dtype=torch.int64)
        is_best = torch.zeros_like(best, dtype=torch.bool)

        step = max(1, _PAIRS_AT_ONCE // best.numel())
        for first in range(0, targets.boxes.shape[1], step):
            boxes = targets.boxes[:, first : first + step].permute(2, 0, 1)[..., None]
            classes = targets.classes[:, first : first + step, None]
            shared = _intersection(boxes, corners)  # [B, step, N]
            covered = covered.maximum((shared * (classes == IGNORED)).amax(1))
            union = (_area(boxes) + areas).sub_(shared).clamp_(min=1e-12)
            iou = shared.mul_(classes > BACKGROUND).div_(union)
            highest, index = iou.max(1)
            truths = torch.where(highest > best, index + first, truths)
            best = best.maximum(highest)
            if self.keep_best:
                is_best |= (iou >= iou.amax(2, keepdim=True).clamp(min=1e-30)).any(1)

        # What lies in an ignored region may well be an object, so it is not taught as background.
        unsure = (best >= self.background_below) | (covered > self.background_below * areas[:, 0])
        is_object = (best >= self.object_from) | is_best
        others = torch.where(unsure, IGNORED, BACKGROUND)
        return Matches(truths, targets.classes.gather(1, truths).where(is_object, others))


def _area(corners: Tensor) -> Tensor:
    return (corners[2] - corners[0]) * (corners[3] - corners[1])


def _intersection(a: Tensor, b: Tensor) -> Tensor:
    width = a[2].minimum(b[2]).sub_(a[0].maximum(b[0])).clamp_(min=0)
    height = a[3].minimum(b[3]).sub_(a[1].maximum(b[1])).clamp_(min=0)
    return width.mul_(height)
