"""Which images each step sees, and how. All of it follows from the seed and the step's number.

So a resumed run needs no saved data state, and any number of workers takes the same steps.
"""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from model import Transform
from pipeline.datasets import Dataset
from pipeline.training.settings import Settings

SCALES = (0.8, 0.9, 1.0, 1.1)  # of the run's resize rule; a batch has one
_SHAPES_PER_DOUBLING = 4  # of the aspect ratio
_VALIDATION_BATCH = 4


class Draw(NamedTuple):
    """One global batch."""

    images: np.ndarray  # [B] positions in the dataset
    flips: np.ndarray  # [B]
    seeds: np.ndarray  # [B] for the model's samplers
    transform: Transform


class Order:
    def __init__(self, dataset: Dataset, settings: Settings) -> None:
        self.settings = settings
        self.steps_per_epoch = math.ceil(len(dataset) / settings.batch_size)
        self.steps = self.steps_per_epoch * settings.epochs
        widths, heights = dataset.sizes.T
        self._shapes = np.round(_SHAPES_PER_DOUBLING * np.log2(widths / heights))
        self._epochs: dict[int, list[np.ndarray]] = {}

    def draw(self, step: int) -> Draw:
        epoch, position = divmod(step, self.steps_per_epoch)
        if epoch not in self._epochs:
            self._epochs = {epoch: self._shuffle(epoch)}
        images = self._epochs[epoch][position]
        random = np.random.default_rng([self.settings.seed, epoch, position + 1])
        scale = random.choice(SCALES)
        sizes = (math.ceil(scale * s) for s in (self.settings.min_size, self.settings.max_size))
        flips, seeds = random.random(len(images)) < 0.5, random.integers(1 << 62, size=len(images))
        return Draw(images, flips, seeds, Transform(*sizes))

    def _shuffle(self, epoch: int) -> list[np.ndarray]:
        """Every image once, in batches of like shape, which need little padding."""
        random = np.random.default_rng([self.settings.seed, epoch, 0])
        size = self.settings.batch_size
        odd, rest = np.split(random.permutation(len(self._shapes)), [len(self._shapes) % size])
        batches = rest[np.argsort(self._shapes[rest], kind="stable")].reshape(-1, size)
        return [*random.permutation(batches), *([odd] if len(odd) else [])]


def validation_batches(dataset: Dataset, transform: Transform) -> list[list[int]]:
    """Every image once. As in detection, a batch holds one canvas."""
    by_canvas = defaultdict(list)
    for index, (width, height) in enumerate(dataset.sizes.tolist()):
        by_canvas[transform.canvas(height, width)].append(index)
    return [
        images[first : first + _VALIDATION_BATCH]
        for images in by_canvas.values()
        for first in range(0, len(images), _VALIDATION_BATCH)
    ]
