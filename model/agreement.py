"""Whether int8 finds what fp32 finds, judged on the user's own images."""

import torch

from model.engine import Engine
from model.roi_heads import BatchDetections
from model.transform import ImageBatch

ENOUGH_BOXES = 40
ENOUGH_IMAGES = 8
SCORE_TOLERANCE = 0.25
MIN_IOU = 0.5  # NMS may keep another of several near-equal boxes
MAX_LOST_SHARE = 0.1
LOST_BY_CHANCE = 3  # so that a few borderline boxes cannot stop a sound run


class PrecisionError(ValueError):
    """The chosen precision changes this model's results too much."""


class AgreementCheck:
    """Compares results with a reference engine's until it has seen enough to judge."""

    def __init__(self, reference: Engine, score_threshold: float) -> None:
        self.confident_score = (1 + score_threshold) / 2  # clear of boxes that only just pass
        self.reference: Engine | None = reference
        self.images = self.boxes = self.lost = 0

    def __call__(self, batch: ImageBatch, found: BatchDetections) -> None:
        for image in range(len(found.counts)):
            if self.reference is not None and not self._failed:
                (expected,) = self.reference.stream([batch.select([image])])
                self._compare(_unpadded(found, image), _unpadded(expected, 0))
        if self._failed:
            raise PrecisionError(
                f"int8 disagrees with fp32 on {self.lost} of {self.boxes} confident boxes in your "
                "images; use --precision auto with these weights"
            )

    @property
    def _failed(self) -> bool:
        return self.lost > LOST_BY_CHANCE + MAX_LOST_SHARE * self.boxes

    def _compare(self, found: list[torch.Tensor], expected: list[torch.Tensor]) -> None:
        from torchvision.ops import box_iou

        (boxes, scores, classes), (true_boxes, true_scores, true_classes) = found, expected
        alike = (
            (box_iou(boxes, true_boxes) >= MIN_IOU)
            & ((scores[:, None] - true_scores).abs() <= SCORE_TOLERANCE)
            & (classes[:, None] == true_classes)
        )
        confident = torch.cat([scores, true_scores]) >= self.confident_score
        matched = torch.cat([alike.any(1), alike.any(0)])
        self.images += 1
        self.boxes += int(confident.sum())
        self.lost += int((confident & ~matched).sum())
        if self.boxes >= ENOUGH_BOXES or self.images >= ENOUGH_IMAGES:
            self.reference = None  # frees a whole model


def _unpadded(found: BatchDetections, image: int) -> list[torch.Tensor]:
    return [part[image, : found.counts[image]] for part in found[:3]]
