"""The whole network. Its state dict has the same keys as torchvision's."""

from typing import Self

from torch import nn

from model.anchors import Anchors
from model.backbone import build_backbone
from model.losses import Losses
from model.matcher import Targets
from model.presets import DEFAULT_SCORE_THRESHOLD, Preset
from model.roi_heads import BatchDetections, BoxPredictor, RoIHeads, RoIPooler, build_box_head
from model.rpn import RPN, RPNHead
from model.sampler import Sampler
from model.transform import ImageBatch


class FasterRCNN(nn.Module):
    def __init__(self, *, backbone: nn.Module, rpn: RPN, roi_heads: RoIHeads) -> None:
        super().__init__()
        self.backbone = backbone
        self.rpn = rpn
        self.roi_heads = roi_heads

    @classmethod
    def build(cls, preset: Preset, num_classes: int) -> Self:
        """A model with random weights. `num_classes` counts the background."""
        backbone, channels, strides = build_backbone(preset)
        anchors = Anchors(sizes=preset.anchor_sizes, aspect_ratios=preset.aspect_ratios)
        width = preset.head_width
        rpn = RPN(
            head=RPNHead(
                channels=channels, anchors_per_cell=anchors.per_cell, convs=preset.rpn_convs
            ),
            anchors=anchors,
            candidates=preset.rpn_candidates,
            proposals=preset.rpn_proposals,
            training_proposals=preset.rpn_training_proposals,
            score_threshold=preset.rpn_score_threshold,
            nms_threshold=preset.rpn_nms_threshold,
        )
        roi_heads = RoIHeads(
            pooler=RoIPooler(strides=strides),
            box_head=build_box_head(channels=channels, convs=preset.head_convs, width=width),
            box_predictor=BoxPredictor(width=width, num_classes=num_classes),
            sampler=Sampler(count=preset.head_samples, object_share=0.25),
            nms_threshold=preset.nms_threshold,
            max_detections=preset.max_detections,
        )
        return cls(backbone=backbone, rpn=rpn, roi_heads=roi_heads)

    def detect(
        self, batch: ImageBatch, score_threshold: float = DEFAULT_SCORE_THRESHOLD
    ) -> BatchDetections:
        """Boxes in pixels of the original images. No shape depends on the data."""
        maps = self.backbone(batch.pixels.permute(0, 3, 1, 2))
        proposals = self.rpn(maps, batch.pixels.shape[1:3], batch.sizes)
        found = self.roi_heads(maps, proposals, batch.sizes, score_threshold)
        return found._replace(boxes=batch.to_original(found.boxes))

    def losses(self, batch: ImageBatch, targets: Targets) -> Losses:
        """The four losses of each image. No shape depends on the data here either."""
        maps = self.backbone(batch.pixels.permute(0, 3, 1, 2))
        canvas, count = batch.pixels.shape[1:3], self.rpn.training_proposals
        proposals = self.rpn.propose(maps, canvas, batch.sizes, candidates=count, proposals=count)
        return Losses(
            *self.rpn.losses(maps, canvas, targets),
            *self.roi_heads.losses(maps, proposals, targets),
        )
