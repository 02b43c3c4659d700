"""The region proposal network.

Shapes:
    B     images in the batch
    H, W  cells of one level's feature map
    A     anchors in each cell
    N     candidates, the best-scoring anchors of every level
    R     proposals kept for each image, padded
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from kernels import grouped_nms
from model.anchors import Anchors
from model.box_coder import BoxCoder, clip, has_sides
from model.padded import take

CODER = BoxCoder(centre_weight=1, size_weight=1)
MIN_SIDE = 1e-3


class Proposals(NamedTuple):
    boxes: Tensor  # [B, R, 4], best first
    counts: Tensor  # [B]
    finite: Tensor  # [B], false where an activation overflowed


class RPNHead(nn.Module):
    def __init__(self, *, channels: int, anchors_per_cell: int, convs: int) -> None:
        super().__init__()
        self.conv = nn.Sequential()
        for _ in range(convs):
            conv = nn.Conv2d(channels, channels, 3, padding=1)
            self.conv.append(nn.Sequential(conv, nn.ReLU(inplace=True)))
        self.cls_logits = nn.Conv2d(channels, anchors_per_cell, 1)
        self.bbox_pred = nn.Conv2d(channels, anchors_per_cell * 4, 1)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d) and layer.bias is not None:
                nn.init.normal_(layer.weight, std=0.01)
                nn.init.zeros_(layer.bias)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.conv(features)
        logits = self.cls_logits(hidden).permute(0, 2, 3, 1).flatten(1)  # [B, H*W*A]
        deltas = self.bbox_pred(hidden).permute(0, 2, 3, 1).reshape(*logits.shape, 4)
        return logits, deltas


class RPN(nn.Module):
    def __init__(
        self,
        *,
        head: RPNHead,
        anchors: Anchors,
        candidates: int,
        proposals: int,
        score_threshold: float,
        nms_threshold: float,
    ) -> None:
        super().__init__()
        self.head = head
        self.anchors = anchors
        self.candidates = candidates
        self.proposals = proposals
        self.score_threshold = score_threshold
        self.nms_threshold = nms_threshold

    def forward(self, maps: list[Tensor], canvas: Sequence[int], image_sizes: Tensor) -> Proposals:
        per_level = [self._best_anchors(x, level, canvas) for level, x in enumerate(maps)]
        logits, deltas, anchors, levels = (torch.cat(p, 1) for p in zip(*per_level, strict=True))

        boxes = clip(CODER.decode(deltas.float(), anchors), image_sizes)  # [B, N, 4]
        scores = logits.float().sigmoid()
        usable = has_sides(boxes, MIN_SIDE) & (scores >= self.score_threshold)
        scores = scores.where(usable, -torch.inf)
        kept, counts = grouped_nms(boxes, scores, levels, self.nms_threshold, self.proposals)
        # NaN and infinity rank first, so the candidates show an overflow anywhere in the maps.
        return Proposals(take(boxes, kept), counts, logits.isfinite().all(1))

    def _best_anchors(
        self, features: Tensor, level: int, canvas: Sequence[int]
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        logits, deltas = self.head(features)
        logits, index = logits.topk(min(self.candidates, logits.shape[1]))
        anchors = self.anchors.at(index, level, features.shape[2:], canvas)
        return logits, take(deltas, index), anchors, torch.full_like(index, level)
