"""COCO's metrics of detections against a dataset, with the best score threshold for each class."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from hotcoco import COCO, COCOeval

from pipeline.datasets import Dataset

# pycocotools' twelve numbers, in its order.
STATS = (
    *("ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large"),
    *("ar1", "ar10", "ar100", "ar_small", "ar_medium", "ar_large"),
)


class Predictions(NamedTuple):
    images: np.ndarray  # [N] position in the dataset
    boxes: np.ndarray  # [N, 4] x1, y1, x2, y2 in pixels of the upright original
    scores: np.ndarray  # [N]
    classes: np.ndarray  # [N] 1-based position in `labels`
    labels: Sequence[str]  # the model's class names


@dataclass(frozen=True)
class ClassMetrics:
    label: str
    objects: int
    ap: float
    ap50: float
    # Keeping scores of at least `threshold` gives the best F1 at IoU 0.5. None if nothing is found.
    threshold: float | None
    f1: float
    precision: float
    recall: float


class Metrics:
    """The scores of some predictions. Those of a class that the dataset lacks are left out."""

    def __init__(self, dataset: Dataset, predictions: Predictions) -> None:
        self.dataset = dataset
        positions = np.array([0, *match_names(predictions.labels, dataset.labels)])
        classes = positions[np.asarray(predictions.classes, np.int64)]
        known = classes > 0
        self.predictions = found = Predictions(  # in the dataset's classes
            np.asarray(predictions.images, np.int64)[known],
            np.asarray(predictions.boxes, np.float64).reshape(-1, 4)[known],
            np.asarray(predictions.scores, np.float64)[known],
            classes[known],
            dataset.labels,
        )
        truth = _ground_truth(dataset)
        rows = np.c_[found.images, _sized(found.boxes), found.scores, found.classes]
        self._evaluation = COCOeval(truth, truth.load_res(rows), "bbox")
        self._evaluation.evaluate()
        self._evaluation.accumulate()
        self._evaluation.summary_lines()  # fills `stats` without printing
        # As in pycocotools, -1 stands for a size range without objects.
        self.stats = dict(zip(STATS, map(float, self._evaluation.stats), strict=True))
        self.ap, self.ap50 = max(self.stats["ap"], 0.0), max(self.stats["ap50"], 0.0)

    @cached_property
    def precision(self) -> np.ndarray:
        """[IoU 0.5 to 0.95, recall 0 to 1, class]; -1 for a class without objects."""
        return np.asarray((self._evaluation.eval or {})["precision"])[..., 0, -1]

    @cached_property
    def outcomes(self) -> tuple[np.ndarray, np.ndarray]:
        """At IoU 0.5, for each prediction and each scored truth: 1 matched, 0 not, -1 ignored."""
        statuses = self._evaluation.image_diagnostics(iou_thr=0.5)

        def column(status: dict[int, str], length: int) -> np.ndarray:
            outcome = np.full(length, -1, np.int8)
            rows = np.fromiter(status, np.int64, len(status)) - 1  # ids count from 1
            outcome[rows] = [value in ("tp", "matched") for value in status.values()]
            return outcome

        return (
            column(statuses["dt_status"], len(self.predictions.scores)),
            column(statuses["gt_status"], len(self.dataset.scored.classes)),
        )

    @cached_property
    def classes(self) -> list[ClassMetrics]:
        """One entry for each class that has objects."""
        (hits, truths), found = self.outcomes, self.predictions
        objects = np.bincount(self.dataset.scored.classes[truths >= 0])
        order = np.lexsort((-found.scores, found.classes))
        order = order[hits[order] >= 0]
        starts = found.classes[order].searchsorted(range(len(objects) + 1))
        return [
            ClassMetrics(
                self.dataset.labels[c - 1],
                int(objects[c]),
                float(self.precision[:, :, c - 1].mean()),
                float(self.precision[0, :, c - 1].mean()),
                *_best_f1(found.scores[rows], hits[rows], int(objects[c])),
            )
            for c in np.flatnonzero(objects)
            for rows in [order[starts[c] : starts[c + 1]]]
        ]


def coco_metrics(dataset: Dataset, predictions: Predictions) -> Metrics:
    """Score `predictions` over every image of `dataset`, matching classes by name."""
    return Metrics(dataset, predictions)


def match_names(names: Sequence[str], labels: Sequence[str]) -> list[int]:
    """Each name's 1-based position in `labels`, or 0. Case and `_` count only where they differ."""

    def plain(name: str) -> str:
        return " ".join(name.casefold().replace("_", " ").split())

    exact = {label: i for i, label in enumerate(labels, 1)}
    loose = {plain(label): i for label, i in exact.items() if label not in names}
    return [exact.get(name) or loose.get(plain(name), 0) for name in names]


def _sized(corners: np.ndarray) -> np.ndarray:
    return np.c_[corners[:, :2], corners[:, 2:] - corners[:, :2]]


def _ground_truth(dataset: Dataset) -> COCO:
    truth, boxes = dataset.scored, _sized(dataset.scored.corners)
    areas = np.where(np.isnan(truth.areas), boxes[:, 2] * boxes[:, 3], truth.areas)
    # An area outside every size range makes COCO ignore a box as VOC does a difficult one. Marked
    # as a crowd, it would also excuse any small detection inside it.
    areas[truth.difficult] = -1
    return COCO.from_arrays(
        [{"id": i, "width": w, "height": h} for i, (w, h) in enumerate(dataset.sizes.tolist())],
        [{"id": i, "name": name} for i, name in enumerate(dataset.labels, 1)],
        truth.images,
        truth.classes,
        boxes,
        area=areas,
        iscrowd=truth.crowd,
    )


def _best_f1(
    scores: np.ndarray, hits: np.ndarray, objects: int
) -> tuple[float | None, float, float, float]:
    """Threshold, F1, precision and recall at the best cut of `scores`, which fall."""
    if not hits.any():
        return None, 0.0, 0.0, 0.0
    kept = np.flatnonzero(np.diff(scores, append=-np.inf)) + 1  # equal scores cannot be parted
    right = np.cumsum(hits, dtype=np.int64)[kept - 1]
    f1 = 2 * right / (kept + objects)
    best = f1.argmax()
    threshold = scores[kept[best] - 1]
    return threshold.item(), f1[best].item(), *(right[best] / [kept[best], objects]).tolist()
