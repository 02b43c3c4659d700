"""The region proposal network.

Shapes:
    B     images in the batch
    H, W  cells of one level's feature map
    A     anchors in each cell
    N     candidates, the best-scoring anchors of every level
    R     proposals kept for each image, padded
    S     anchors sampled from each image for the losses
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kernels import grouped_nms
from model.anchors import Anchors
from model.box_coder import BoxCoder, clip, has_sides
from model.losses import box_loss, objectness_loss
from model.matcher import Matcher, Targets
from model.padded import take
from model.patches import patches_around
from model.sampler import Sampler

CODER = BoxCoder(centre_weight=1, size_weight=1)
MATCHER = Matcher(object_from=0.7, background_below=0.3, keep_best=True)
SAMPLER = Sampler(count=256, object_share=0.5)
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

    def at(self, maps: list[Tensor], index: Tensor) -> tuple[Tensor, Tensor]:
        """What `forward` gives for [B, S] anchors, numbered through all levels.

        The losses read a few hundred anchors. Going backward through only the cells that those
        depend on gives the same gradients for a fiftieth of the work.
        """
        per_cell = self.cls_logits.out_channels
        convs = [layer for layer in self.conv.modules() if isinstance(layer, nn.Conv2d)]
        hidden, on_map = patches_around(maps, index // per_cell, radius=len(convs))
        for conv in convs:  # unpadded, so each takes a ring off the patch
            on_map = on_map[:, 1:-1, 1:-1]
            hidden = _convolve_patches(hidden, conv).relu() * on_map
        slot = (index % per_cell).view(-1, 1, 1)
        logits = _convolve_patches(hidden, self.cls_logits).view(-1, per_cell, 1)
        deltas = _convolve_patches(hidden, self.bbox_pred).view(-1, per_cell, 4)
        logits, deltas = logits.take_along_dim(slot, 1), deltas.take_along_dim(slot, 1)
        return logits.view(index.shape), deltas.view(*index.shape, 4)


def _convolve_patches(patches: Tensor, conv: nn.Conv2d) -> Tensor:
    """On [N, side, side, C] squares this small, one matrix product beats a convolution routine."""
    size = conv.kernel_size[0]
    starts = range(patches.shape[1] - size + 1)
    windows = torch.stack(
        [patches[:, y : y + size, x : x + size] for y in starts for x in starts], 1
    )
    outputs = F.linear(windows.flatten(2), conv.weight.permute(0, 2, 3, 1).flatten(1), conv.bias)
    return outputs.unflatten(1, (len(starts), len(starts)))


class RPN(nn.Module):
    def __init__(
        self,
        *,
        head: RPNHead,
        anchors: Anchors,
        candidates: int,
        proposals: int,
        training_proposals: int,
        score_threshold: float,
        nms_threshold: float,
    ) -> None:
        super().__init__()
        self.head = head
        self.anchors = anchors
        self.candidates = candidates
        self.proposals = proposals
        self.training_proposals = training_proposals
        self.score_threshold = score_threshold
        self.nms_threshold = nms_threshold

    def forward(self, maps: list[Tensor], canvas: Sequence[int], image_sizes: Tensor) -> Proposals:
        return self.propose(maps, canvas, image_sizes, self.candidates, self.proposals)

    @torch.no_grad()
    def propose(
        self,
        maps: list[Tensor],
        canvas: Sequence[int],
        image_sizes: Tensor,
        candidates: int,
        proposals: int,
    ) -> Proposals:
        per_level = [self._best_anchors(x, i, canvas, candidates) for i, x in enumerate(maps)]
        logits, deltas, anchors, levels = (torch.cat(p, 1) for p in zip(*per_level, strict=True))

        boxes = clip(CODER.decode(deltas.float(), anchors), image_sizes)  # [B, N, 4]
        scores = logits.float().sigmoid()
        usable = has_sides(boxes, MIN_SIDE) & (scores >= self.score_threshold)
        scores = scores.where(usable, -torch.inf)
        kept, counts = grouped_nms(boxes, scores, levels, self.nms_threshold, proposals)
        # NaN and infinity rank first, so the candidates show an overflow anywhere in the maps.
        return Proposals(take(boxes, kept), counts, logits.isfinite().all(1))

    def losses(
        self, maps: list[Tensor], canvas: Sequence[int], targets: Targets
    ) -> tuple[Tensor, Tensor]:
        anchors = self.anchors.all([x.shape[2:] for x in maps], canvas)
        matches = MATCHER(anchors[None], targets)
        index, classes = SAMPLER(matches.classes, targets.seeds)
        logits, deltas = self.head.at(maps, index)
        wanted = CODER.encode(take(targets.boxes, matches.truths.gather(1, index)), anchors[index])
        return objectness_loss(logits, classes), box_loss(deltas, wanted, classes)

    def _best_anchors(
        self, features: Tensor, level: int, canvas: Sequence[int], candidates: int
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        logits, deltas = self.head(features)
        logits, index = logits.topk(min(candidates, logits.shape[1]))
        anchors = self.anchors.at(index, level, features.shape[2:], canvas)
        return logits, take(deltas, index), anchors, torch.full_like(index, level)
