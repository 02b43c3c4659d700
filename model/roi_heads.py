"""The second stage: pool each proposal's features, classify it, and refine its box.

Shapes:
    B  images in the batch
    R  proposals for each image, padded
    C  classes, with the background first
    K  best classes of a proposal, which are all that can pass the score threshold
    D  detections for each image, padded
    S  proposals sampled from each image for the losses
"""

import math
from collections import OrderedDict
from typing import NamedTuple

import torch
from torch import Tensor, nn

from kernels import grouped_nms, multilevel_roi_align
from model.box_coder import BoxCoder, clip, has_sides
from model.losses import box_loss, classifier_loss
from model.matcher import BACKGROUND, IGNORED, Matcher, Targets
from model.padded import is_real, take
from model.rpn import Proposals
from model.sampler import Sampler

CODER = BoxCoder(centre_weight=10, size_weight=5)
MATCHER = Matcher(object_from=0.5, background_below=0.5, keep_best=False)
MIN_SIDE = 1e-2
POOLED_SIZE = 7


class BatchDetections(NamedTuple):
    """Image `i` has `counts[i]` detections, best first. What follows them is padding."""

    boxes: Tensor  # [B, D, 4]
    scores: Tensor  # [B, D]
    classes: Tensor  # [B, D], 1-based positions in the checkpoint's labels
    counts: Tensor  # [B]
    finite: Tensor  # [B], false where an activation overflowed


class RoIPooler(nn.Module):
    """RoIAlign from the level on which a box is about as large as a 224 px one at stride 16."""

    def __init__(self, *, strides: tuple[int, ...]) -> None:
        super().__init__()
        self.scales = [1 / stride for stride in strides]
        self.finest, self.coarsest = math.log2(strides[0]), math.log2(strides[-1])

    def forward(self, maps: list[Tensor], boxes: Tensor) -> Tensor:
        """[B, R, 4] boxes to [B*R, channels, 7, 7] features."""
        side = (boxes[..., 2:] - boxes[..., :2]).prod(-1).sqrt()
        level = (4 + (side / 224).log2() + 1e-6).floor().nan_to_num(0)
        level = (level.clamp(self.finest, self.coarsest) - self.finest).long()
        image = torch.arange(len(boxes), device=boxes.device).view(-1, 1, 1)
        rois = torch.cat([image.expand(-1, boxes.shape[1], 1), boxes], -1).flatten(0, 1)
        pooled_maps, size = maps[: len(self.scales)], (POOLED_SIZE, POOLED_SIZE)
        return multilevel_roi_align(pooled_maps, rois, level.flatten(), self.scales, size, 2, False)


def build_box_head(*, channels: int, convs: int, width: int) -> nn.Sequential:
    fc = nn.Linear(channels * POOLED_SIZE**2, width)
    if not convs:
        return nn.Sequential(
            OrderedDict(
                flatten=nn.Flatten(),
                fc6=fc,
                relu6=nn.ReLU(inplace=True),
                fc7=nn.Linear(width, width),
                relu7=nn.ReLU(inplace=True),
            )
        )
    head = nn.Sequential()
    for _ in range(convs):
        conv = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
        head.append(nn.Sequential(conv, nn.BatchNorm2d(channels), nn.ReLU(inplace=True)))
    return head.extend([nn.Flatten(), fc, nn.ReLU(inplace=True)])


class BoxPredictor(nn.Module):
    def __init__(self, *, width: int, num_classes: int) -> None:
        super().__init__()
        self.cls_score = nn.Linear(width, num_classes)
        self.bbox_pred = nn.Linear(width, num_classes * 4)

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        hidden = hidden.float()  # scores and boxes stay in fp32, whatever the layers before
        return self.cls_score(hidden), self.bbox_pred(hidden).unflatten(-1, (-1, 4))


class RoIHeads(nn.Module):
    def __init__(
        self,
        *,
        pooler: RoIPooler,
        box_head: nn.Sequential,
        box_predictor: BoxPredictor,
        sampler: Sampler,
        nms_threshold: float,
        max_detections: int,
    ) -> None:
        super().__init__()
        self.pooler = pooler
        self.box_head = box_head
        self.box_predictor = box_predictor
        self.sampler = sampler
        self.nms_threshold = nms_threshold
        self.max_detections = max_detections

    def forward(
        self, maps: list[Tensor], proposals: Proposals, image_sizes: Tensor, score_threshold: float
    ) -> BatchDetections:
        logits, deltas = self._predict(maps, proposals.boxes)
        real = is_real(proposals.counts, logits.shape[1])[..., None]  # [B, R, 1]
        finite = proposals.finite & (logits.isfinite() | ~real).flatten(1).all(1)

        # Scores sum to one, so no more than 1 / threshold of them can pass it.
        passable = min(logits.shape[2] - 1, int(1 / max(score_threshold, 1e-9)))
        scores, classes = logits.float().softmax(-1)[..., 1:].topk(passable)  # [B, R, K]
        classes = classes + 1
        deltas = deltas.float().take_along_dim(classes[..., None], 2)
        boxes = CODER.decode(deltas, proposals.boxes[:, :, None]).flatten(1, 2)
        boxes = clip(boxes, image_sizes)  # [B, R*K, 4]

        usable = (real & (scores > score_threshold)).flatten(1) & has_sides(boxes, MIN_SIDE)
        scores, classes = scores.flatten(1).where(usable, -torch.inf), classes.flatten(1)
        kept, counts = grouped_nms(boxes, scores, classes, self.nms_threshold, self.max_detections)
        return BatchDetections(
            take(boxes, kept), scores.gather(1, kept), classes.gather(1, kept), counts, finite
        )

    def losses(
        self, maps: list[Tensor], proposals: Proposals, targets: Targets
    ) -> tuple[Tensor, Tensor]:
        # The truths join the proposals, so that there are objects to learn from at the start.
        boxes = torch.cat([proposals.boxes, targets.boxes], 1)
        real = is_real(proposals.counts, proposals.boxes.shape[1])
        real = torch.cat([real, targets.classes > BACKGROUND], 1)
        matches = MATCHER(boxes, targets)
        index, classes = self.sampler(matches.classes.where(real, IGNORED), targets.seeds)

        boxes = take(boxes, index)  # [B, S, 4]
        logits, deltas = self._predict(maps, boxes)
        deltas = deltas.take_along_dim(classes.clamp(min=0)[..., None, None], 2)[:, :, 0]
        wanted = CODER.encode(take(targets.boxes, matches.truths.gather(1, index)), boxes)
        return classifier_loss(logits, classes), box_loss(deltas, wanted, classes)

    def _predict(self, maps: list[Tensor], boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Logits [B, R, C] and deltas [B, R, C, 4] of [B, R, 4] boxes."""
        hidden = self.box_head(self.pooler(maps, boxes))
        return self.box_predictor(hidden.unflatten(0, boxes.shape[:2]))
