"""The stage that reads, augments and batches one worker's share of a run."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional as F

from model import IGNORED, ImageBatch, ImageError, Targets, Transform, decode_image
from pipeline import storage
from pipeline.datasets import Dataset, Sample
from pipeline.training.order import Order, validation_batches
from pipeline.training.settings import Settings

_READS_AT_ONCE = 8


class Work(NamedTuple):
    images: list[int]  # positions in the dataset
    batch: ImageBatch
    shares: torch.Tensor  # [B] of the step; 0 for an unreadable image or a filler
    targets: Targets | None  # None in validation
    unreadable: dict[str, str]  # address and cause


class Loader:
    """`loader[i]` is a worker's i-th work in a run: in each epoch its steps, then validation."""

    def __init__(
        self,
        train: Dataset,
        val: Dataset | None,
        settings: Settings,
        *,
        rank: int = 0,
        workers: int = 1,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.train, self.val, self.settings = train, val, settings
        self.rank, self.workers, self.dtype = rank, workers, dtype
        self.order = Order(train, settings)
        self.transform = Transform(settings.min_size, settings.max_size)
        self.validation = validation_batches(val, self.transform)[rank::workers] if val else []
        self._per_epoch = self.order.steps_per_epoch + len(self.validation)

    def remaining(self, steps_done: int) -> range:
        epoch, position = divmod(steps_done, self.order.steps_per_epoch)
        return range(epoch * self._per_epoch + position, self.settings.epochs * self._per_epoch)

    def __getitem__(self, index: int) -> Work:
        epoch, position = divmod(index, self._per_epoch)
        if position < self.order.steps_per_epoch:
            return self._training(epoch * self.order.steps_per_epoch + position)
        assert self.val
        images = self.validation[position - self.order.steps_per_epoch]
        pictures, readable, unreadable = _read([self.val[image] for image in images])
        return Work(images, self.transform.batch(pictures, self.dtype), readable, None, unreadable)

    def _training(self, step: int) -> Work:
        images, flips, seeds, transform = self.order.draw(step)
        # Padding reaches the features, so every worker pads to the canvas of the whole batch.
        sizes = self.train.sizes[images].tolist()
        rows, columns = np.max([transform.canvas(height, width) for width, height in sizes], 0)
        own = np.arange(self.rank, len(images), self.workers)
        share = 1 / self.settings.batch_size if len(own) else 0.0
        own = own if len(own) else np.array([0])  # every worker has to take part in every step

        samples = [self.train[image] for image in images[own]]
        pictures, readable, unreadable = _read(samples)
        pictures = [p[:, ::-1] if flip else p for p, flip in zip(pictures, flips[own], strict=True)]
        batch = transform.batch(pictures, self.dtype)
        padding = (0, 0, 0, columns - batch.pixels.shape[2], 0, rows - batch.pixels.shape[1])
        batch = batch._replace(pixels=F.pad(batch.pixels, padding)) if any(padding) else batch
        targets = Targets(*_labels(samples, flips[own], batch), torch.from_numpy(seeds[own]))
        return Work(images[own].tolist(), batch, share * readable, targets, unreadable)


def _read(samples: Sequence[Sample]) -> tuple[list[np.ndarray], torch.Tensor, dict[str, str]]:
    """Pictures, with a black one for each that does not decode; 1 for those that do; causes."""
    unreadable = {}

    def picture(sample: Sample) -> np.ndarray:
        try:
            decoded = decode_image(storage.read(sample.image))
            if decoded.shape[:2] == (sample.height, sample.width):
                return decoded
            unreadable[sample.image] = "its size has changed since the label check"
        except ImageError as error:
            unreadable[sample.image] = str(error)
        return np.zeros((sample.height, sample.width, 3), np.uint8)

    with ThreadPoolExecutor(_READS_AT_ONCE) as threads:
        pictures = list(threads.map(picture, samples))
    return pictures, torch.tensor([float(s.image not in unreadable) for s in samples]), unreadable


def _labels(
    samples: Sequence[Sample], flips: np.ndarray, batch: ImageBatch
) -> tuple[torch.Tensor, torch.Tensor]:
    """Padded boxes on the canvas, and their classes."""
    length = max(1, *(len(sample.boxes) + len(sample.ignored) for sample in samples))
    boxes = np.zeros((len(samples), length, 4), np.float32)
    classes = np.zeros((len(samples), length), np.int64)
    for row, (sample, flip) in enumerate(zip(samples, flips, strict=True)):
        corners = np.concatenate([sample.boxes, sample.ignored])
        if flip:
            corners[:, [0, 2]] = sample.width - corners[:, [2, 0]]
        boxes[row, : len(corners)] = corners
        classes[row, : len(corners)] = [*sample.classes, *[IGNORED] * len(sample.ignored)]
    scales = (batch.sizes / batch.original_sizes).flip(1).repeat(1, 2)
    return torch.from_numpy(boxes) * scales[:, None], torch.from_numpy(classes)
