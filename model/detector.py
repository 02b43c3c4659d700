"""A checkpoint, made fast for one device."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from model.agreement import AgreementCheck
from model.cpu.engine import CpuEngine
from model.decoding import ImageError, decode_image, to_rgb_array
from model.drawing import draw_boxes
from model.engine import Engine
from model.gpu.engine import GpuEngine
from model.precision import choose_device, choose_precision, input_dtype
from model.presets import DEFAULT_SCORE_THRESHOLD, DEFAULT_WEIGHTS
from model.roi_heads import BatchDetections
from model.transform import ImageBatch, Transform
from model.weights.checkpoint import Checkpoint
from model.weights.loading import load_checkpoint

ImageLike = str | os.PathLike[str] | bytes | Image.Image | np.ndarray


@dataclass(frozen=True)
class Detections:
    """What was found in one image, best first. A notebook shows it as a picture."""

    boxes: np.ndarray  # [n, 4] x1, y1, x2, y2, in pixels of the upright image
    scores: np.ndarray
    label_ids: np.ndarray
    labels: list[str]
    image: np.ndarray = field(repr=False)

    def __len__(self) -> int:
        return len(self.scores)

    def draw(self, min_score: float = 0.5) -> Image.Image:
        count = int((self.scores >= min_score).sum())
        return draw_boxes(self.image, self.boxes[:count], self.labels[:count], self.scores[:count])

    def _repr_png_(self) -> bytes | None:
        return self.draw()._repr_png_()


class Detector:
    """Call it on one image, or give `run` and `stream` batches made by its `transform`.

    `preset`, `labels` and the sizes are `load_checkpoint`'s, for weights that are not loaded yet.
    """

    def __init__(
        self,
        weights: Checkpoint | str | os.PathLike[str] = DEFAULT_WEIGHTS,
        *,
        device: str | torch.device = "auto",
        precision: str = "auto",
        score_threshold: float = DEFAULT_SCORE_THRESHOLD,
        preset: str | None = None,
        labels: Sequence[str] | None = None,
        min_size: int | None = None,
        max_size: int | None = None,
    ) -> None:
        if not 0 <= score_threshold <= 1:
            raise ValueError(f"the score threshold must be from 0 to 1, not {score_threshold}")
        self.score_threshold = score_threshold
        self.device = choose_device(device)
        self.precision = choose_precision(precision, self.device)
        self.input_dtype = input_dtype(self.precision)
        if not isinstance(weights, Checkpoint):
            weights = load_checkpoint(
                weights, preset=preset, labels=labels, min_size=min_size, max_size=max_size
            )
        elif preset or labels or min_size or max_size:
            raise ValueError("a Checkpoint has its own preset, labels and sizes")
        self.checkpoint = weights
        self.transform = Transform(weights.preset.min_size, weights.preset.max_size)
        self._engine = self._build_engine(self.precision)
        self._check = None
        if self.precision == "int8":
            exact = CpuEngine(
                weights, precision="fp32", score_threshold=score_threshold, brief=True
            )
            self._check = AgreementCheck(exact, score_threshold)

    @property
    def batch_size(self) -> int:
        return self._engine.batch_size

    def __call__(self, image: ImageLike) -> Detections:
        """Detect in a file, its bytes, a PIL image, or a uint8 array with RGB last."""
        pixels = _to_pixels(image)
        found = self.run(self.transform.batch([pixels], self.input_dtype))
        boxes, scores, classes = (part[0, : found.counts[0]].numpy() for part in found[:3])
        return Detections(
            boxes=boxes,
            scores=scores,
            label_ids=np.array(self.checkpoint.label_ids)[classes - 1],
            labels=[self.checkpoint.labels[position - 1] for position in classes],
            image=pixels,
        )

    def run(self, batch: ImageBatch) -> BatchDetections:
        (found,) = self.stream([batch])
        return found

    def stream(self, batches: Iterable[ImageBatch]) -> Iterator[BatchDetections]:
        """Each batch's detections, in order. A GPU uploads one while it computes another."""
        in_flight: deque[ImageBatch] = deque()

        def remember(batch: ImageBatch) -> ImageBatch:
            in_flight.append(batch)
            return batch

        for found in self._engine.stream(map(remember, batches)):
            batch = in_flight.popleft()
            if self._check:
                self._check(batch, found)
            yield found if found.finite.all() else self._redo_overflowed(batch, found)

    def _redo_overflowed(self, batch: ImageBatch, found: BatchDetections) -> BatchDetections:
        """Redo only the images that overflowed, so that none depends on its batch-mates."""
        rows = (~found.finite).nonzero()[:, 0]
        if self.precision == "fp16":
            (redone,) = self._wide_engine.stream([batch.select(rows)])
            if redone.finite.all():
                pairs = zip(found, redone, strict=True)
                return BatchDetections(*(old.index_copy(0, rows, new) for old, new in pairs))
        raise OverflowError("the model's activations are not finite: its weights are unusable")

    @cached_property
    def _wide_engine(self) -> Engine:
        return self._build_engine("fp32")

    def _build_engine(self, precision: str) -> Engine:
        if self.device.type == "cuda":
            return GpuEngine(
                self.checkpoint,
                device=self.device,
                precision=precision,
                score_threshold=self.score_threshold,
            )
        return CpuEngine(self.checkpoint, precision=precision, score_threshold=self.score_threshold)


def _to_pixels(image: ImageLike) -> np.ndarray:
    if isinstance(image, str | os.PathLike):
        return decode_image(Path(image).expanduser().read_bytes())
    if isinstance(image, bytes):
        return decode_image(image)
    if isinstance(image, Image.Image):
        return to_rgb_array(image)
    array = np.asarray(image)
    if array.dtype != np.uint8 or array.shape[2:] not in ((), (3,), (4,)) or array.ndim < 2:
        raise ImageError(
            f"an array must be uint8 [height, width, 3], not {array.dtype} {list(array.shape)}"
        )
    return to_rgb_array(Image.fromarray(array))
