"""Faster R-CNN: presets, weights, and the `Detector` that runs them fast."""

from typing import TYPE_CHECKING

from model.lazy import lazy_getattr

# Imported on first use: decoding, drawing and presets need no torch, which takes seconds.
_HOMES = {
    "PrecisionError": "model.agreement",
    "keep_freed_memory": "model.cpu.allocator",
    "IMAGE_SUFFIXES": "model.decoding",
    "MAX_IMAGE_BYTES": "model.decoding",
    "ImageError": "model.decoding",
    "decode_image": "model.decoding",
    "to_rgb_array": "model.decoding",
    "upright_size": "model.decoding",
    "Detections": "model.detector",
    "Detector": "model.detector",
    "draw_boxes": "model.drawing",
    "FasterRCNN": "model.faster_rcnn",
    "Learner": "model.training.learner",
    "Recipe": "model.training.learner",
    "IGNORED": "model.matcher",
    "Targets": "model.matcher",
    "Losses": "model.losses",
    "initial_checkpoint": "model.training.initial",
    "choose_device": "model.precision",
    "choose_precision": "model.precision",
    "input_dtype": "model.precision",
    "COCO_FILES": "model.presets",
    "DEFAULT_SCORE_THRESHOLD": "model.presets",
    "DEFAULT_WEIGHTS": "model.presets",
    "PRECISIONS": "model.presets",
    "PRESETS": "model.presets",
    "Preset": "model.presets",
    "BatchDetections": "model.roi_heads",
    "ImageBatch": "model.transform",
    "Transform": "model.transform",
    "Checkpoint": "model.weights.checkpoint",
    "WeightsError": "model.weights.checkpoint",
    "load_checkpoint": "model.weights.loading",
    "resized": "model.weights.loading",
}
__all__ = list(_HOMES)

if TYPE_CHECKING:
    from model.agreement import PrecisionError
    from model.cpu.allocator import keep_freed_memory
    from model.decoding import (
        IMAGE_SUFFIXES,
        MAX_IMAGE_BYTES,
        ImageError,
        decode_image,
        to_rgb_array,
        upright_size,
    )
    from model.detector import Detections, Detector
    from model.drawing import draw_boxes
    from model.faster_rcnn import FasterRCNN
    from model.losses import Losses
    from model.matcher import IGNORED, Targets
    from model.precision import choose_device, choose_precision, input_dtype
    from model.presets import (
        COCO_FILES,
        DEFAULT_SCORE_THRESHOLD,
        DEFAULT_WEIGHTS,
        PRECISIONS,
        PRESETS,
        Preset,
    )
    from model.roi_heads import BatchDetections
    from model.training.initial import initial_checkpoint
    from model.training.learner import Learner, Recipe
    from model.transform import ImageBatch, Transform
    from model.weights.checkpoint import Checkpoint, WeightsError
    from model.weights.loading import load_checkpoint, resized
else:
    __getattr__ = lazy_getattr(__name__, _HOMES)
