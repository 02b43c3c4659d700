"""What every format's reader returns: one split's labels as written, not yet checked."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import NamedTuple, Self

import numpy as np

# Usual names of each split, in order of preference.
SPLIT_NAMES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}
WHOLE = "all"  # the one split of a dataset that has none


@dataclass(frozen=True)
class Boxes:
    """Parallel columns with one row per labelled box."""

    images: np.ndarray  # [N] position of the box's image
    corners: np.ndarray  # [N, 4] float64 x1, y1, x2, y2; NaN for a box without a shape
    classes: np.ndarray  # [N] 1-based position of the class; 0 for one that is not listed
    crowd: np.ndarray  # [N] a region of many objects
    difficult: np.ndarray  # [N] one object that nobody is expected to find
    areas: np.ndarray  # [N] of the object's mask; NaN where only the box is known

    @classmethod
    def of(cls, images: list[int], corners: object, classes: object, **known: object) -> Self:
        def column(name: str, default: bool | float) -> np.ndarray:
            return np.full(len(images), known.get(name, default), type(default))

        return cls(
            np.asarray(images, np.int64),
            np.asarray(corners, np.float64).reshape(-1, 4),
            np.asarray(classes, np.int64),
            column("crowd", False),
            column("difficult", False),
            column("areas", np.nan),
        )

    @property
    def ignored(self) -> np.ndarray:
        return self.crowd | self.difficult

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        return type(self)(*(getattr(self, column.name)[rows] for column in fields(self)))


class Problem(NamedTuple):
    file: str
    kind: str  # what the totals count, such as "boxes dropped"
    cause: str
    number: int = 1


@dataclass(frozen=True)
class Labels:
    format: str  # "COCO", "VOC" or "YOLO", whose corners are fractions of the image
    names: tuple[str, ...]
    ids: tuple[int, ...]  # the dataset's own id of each class
    images: list[str]  # addresses
    files: list[str]  # for each image, the file to look at when its labels are wrong
    sizes: np.ndarray  # [I, 2] width and height as the labels state them, else 0
    boxes: Boxes
    image_ids: list[int | str] | None = None  # COCO only
    problems: list[Problem] = field(default_factory=list)


def tidy(name: object) -> str:
    """A class name without the odd spaces that editors leave."""
    return " ".join(str(name).split())


Splits = dict[str, Callable[[], Labels]]  # reading waits until a split is chosen
