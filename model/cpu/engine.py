"""Inference on the CPU."""

from collections.abc import Iterable, Iterator

import torch

from model.engine import inference_model
from model.precision import input_dtype
from model.roi_heads import BatchDetections
from model.transform import ImageBatch
from model.weights.checkpoint import Checkpoint


class CpuEngine:
    batch_size = 1  # one image already fills a core, and more spill out of its caches

    def __init__(self, checkpoint: Checkpoint, *, precision: str, score_threshold: float) -> None:
        self.dtype = input_dtype(precision)
        self.score_threshold = score_threshold
        self.model = inference_model(checkpoint, self.dtype)

    @torch.inference_mode()
    def stream(self, batches: Iterable[ImageBatch]) -> Iterator[BatchDetections]:
        for batch in batches:
            batch = batch._replace(pixels=batch.pixels.to(self.dtype))
            yield self.model.detect(batch, self.score_threshold)
