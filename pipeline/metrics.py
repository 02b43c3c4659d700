"""COCO's metrics of detections against a dataset, with the best score threshold for each class."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from hotcoco import COCO, COCOeval

from pipeline.datasets import Boxes, Dataset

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
        known = slice(None) if classes.all() else classes > 0  # a slice copies nothing
        self.predictions = found = Predictions(  # in the dataset's classes
            np.asarray(predictions.images, np.int64)[known],
            np.asarray(predictions.boxes).reshape(-1, 4)[known],
            np.asarray(predictions.scores, np.float64)[known],
            classes[known],
            dataset.labels,
        )
        truth = _ground_truth(dataset)
        evaluation = COCOeval(truth, truth.load_res(_result_rows(found)), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summary_lines()  # fills `stats` without printing
        # As in pycocotools, -1 stands for a size range without objects.
        self.stats = dict(zip(STATS, map(float, evaluation.stats), strict=True))
        self.ap, self.ap50 = max(self.stats["ap"], 0.0), max(self.stats["ap50"], 0.0)
        # [IoU 0.5 to 0.95, recall 0 to 1, class]; -1 for a class without objects
        self.precision = np.asarray((evaluation.eval or {})["precision"])[..., 0, -1]

    @cached_property
    def outcomes(self) -> tuple[np.ndarray, np.ndarray]:
        """At IoU 0.5, for each prediction and each scored truth: 1 matched, 0 not, -1 ignored."""
        truth, found = self.dataset.scored, self.predictions
        ignored = truth.crowd | (_areas(truth) < 0)
        rows, objects, overlaps = _overlapping(found, truth, len(self.dataset.labels))
        # COCO's greedy rule: the surest first, each taking the closest free object, ignored last.
        order = np.lexsort((-objects, -overlaps, ignored[objects], rows, -found.scores[rows]))
        chosen, taken, crowds = (
            dict[int, int](),
            set[int](),
            set(np.flatnonzero(truth.crowd).tolist()),
        )
        for row, target in zip(rows[order].tolist(), objects[order].tolist(), strict=True):
            if row not in chosen and (target not in taken or target in crowds):
                chosen[row] = target
                taken.add(target)
        hits, matched = np.zeros(len(found.scores), np.int8), np.zeros(len(ignored), np.int8)
        hits[list(chosen)] = np.where(ignored[list(chosen.values())], -1, 1)
        matched[list(taken)] = 1
        matched[ignored] = -1
        return hits, matched

    @cached_property
    def classes(self) -> list[ClassMetrics]:
        """One entry for each class that has objects."""
        (hits, truths), found = self.outcomes, self.predictions
        objects = np.bincount(self.dataset.scored.classes[truths >= 0])
        order = np.argsort(2 * found.classes - found.scores)  # by class, the surest first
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


def _result_rows(found: Predictions) -> np.ndarray:
    """[N, 7] image, x, y, width, height, score, class."""
    rows = np.column_stack([found.images, found.boxes, found.scores, found.classes])
    rows[:, 3:5] -= rows[:, 1:3]
    return rows


def _areas(truth: Boxes) -> np.ndarray:
    areas = np.where(np.isnan(truth.areas), _sized(truth.corners)[:, 2:].prod(1), truth.areas)
    # An area outside every size range makes COCO ignore a box as VOC does a difficult one. Marked
    # as a crowd, it would also excuse any small detection inside it.
    return np.where(truth.difficult, -1, areas)


def _overlapping(found: Predictions, truth: Boxes, classes: int) -> tuple[np.ndarray, ...]:
    """Each prediction and object of one image and class with an IoU of at least 0.5, and that IoU.

    hotcoco can report its matches too, but as Python objects that triple the time and memory.
    """
    keys = truth.images * classes + truth.classes
    by_key, wanted = np.argsort(keys), found.images * classes + found.classes
    first, end = (keys[by_key].searchsorted(wanted, side) for side in ("left", "right"))
    pairs = [(np.empty(0, int), np.empty(0, int), np.empty(0))]
    rows = np.flatnonzero(first < end)
    while len(rows):  # every prediction against its first candidate, then its second...
        objects = by_key[first[rows]]
        ours, theirs = found.boxes[rows].astype(float), truth.corners[objects]
        shared = np.minimum(ours[:, 2:], theirs[:, 2:]) - np.maximum(ours[:, :2], theirs[:, :2])
        shared = shared.clip(0).prod(1)
        own, other = (_sized(corners)[:, 2:].prod(1) for corners in (ours, theirs))
        union = np.where(truth.crowd[objects], own, own + other - shared)
        close = (shared > 0) & (2 * shared >= union)
        pairs.append((rows[close], objects[close], shared[close] / union[close]))
        first[rows] += 1
        rows = rows[first[rows] < end[rows]]
    return tuple(map(np.concatenate, zip(*pairs, strict=True)))


def _ground_truth(dataset: Dataset) -> COCO:
    truth = dataset.scored
    return COCO.from_arrays(
        [{"id": i, "width": w, "height": h} for i, (w, h) in enumerate(dataset.sizes.tolist())],
        [{"id": i, "name": name} for i, name in enumerate(dataset.labels, 1)],
        truth.images,
        truth.classes,
        _sized(truth.corners),
        area=_areas(truth),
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
