"""What runs batches through the model on one device."""

from collections.abc import Iterable, Iterator
from typing import Protocol

import torch

from model.faster_rcnn import FasterRCNN
from model.roi_heads import BatchDetections
from model.speedups.fusion import apply_batch_norm_folding, apply_fusion
from model.speedups.layout import apply_channels_last, apply_dtype
from model.transform import ImageBatch
from model.weights.checkpoint import Checkpoint


class Engine(Protocol):
    @property
    def batch_size(self) -> int:
        """The most images worth giving it at once."""

    def stream(self, batches: Iterable[ImageBatch]) -> Iterator[BatchDetections]:
        """Each batch's detections, in order. Both are in host memory."""


def inference_model(checkpoint: Checkpoint, dtype: torch.dtype) -> FasterRCNN:
    """The checkpoint's model after the speed-ups that every device shares."""
    model = checkpoint.build().requires_grad_(False)
    apply_batch_norm_folding(model)
    apply_channels_last(model)
    apply_dtype(model, dtype)
    apply_fusion(model)
    return model
