"""One split, checked and ready to train on or to score against."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pipeline.datasets.labels import Boxes

if TYPE_CHECKING:
    from pipeline.datasets.check import LabelCheck


class Sample(NamedTuple):
    image: str
    width: int
    height: int
    boxes: np.ndarray  # [n, 4] float32 x1, y1, x2, y2 in pixels of the upright image
    classes: np.ndarray  # [n] int64, 1-based position in the dataset's labels
    ignored: np.ndarray  # [m, 4] float32: crowds and difficult objects


@dataclass(frozen=True)
class Dataset:
    labels: tuple[str, ...]  # without background
    label_ids: tuple[int, ...]  # the dataset's own
    images: list[str]  # addresses
    sizes: np.ndarray  # [I, 2] upright width and height
    boxes: Boxes  # inside their images and not empty, in image order
    scored: Boxes  # what metrics use: for COCO the boxes as written, as pycocotools takes them
    check: "LabelCheck"

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Sample:
        index = range(len(self))[index]
        own = self.boxes[slice(*np.searchsorted(self.boxes.images, [index, index + 1]))]
        corners, ignored = own.corners.astype(np.float32), own.ignored
        width, height = self.sizes[index].tolist()
        return Sample(
            self.images[index],
            width,
            height,
            corners[~ignored],
            own.classes[~ignored],
            corners[ignored],
        )
