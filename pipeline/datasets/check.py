"""The label check: fit labels to their images, repair what can be, and name each file touched."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from pipeline.datasets.dataset import Dataset
from pipeline.datasets.labels import Labels, Problem

_ROUNDING = 0.01  # pixels; an overhang or a side smaller than this comes from printing decimals


@dataclass(frozen=True)
class LabelCheck:
    title: str
    images: int
    background: int  # images with no object
    ignored: int  # crowd and difficult boxes
    counts: dict[str, int]  # boxes of each class
    problems: list[Problem]

    @property
    def totals(self) -> dict[str, int]:
        totals = Counter[str]()
        for problem in self.problems:
            totals[problem.kind] += problem.number
        return dict(totals)

    def __str__(self) -> str:
        present = {name: count for name, count in self.counts.items() if count}
        absent = ", ".join(name for name in self.counts if name not in present)
        width = max(map(len, present), default=0)
        by_file = defaultdict(list)
        for file, kind, cause, number in sorted(self.problems):
            by_file[file].append(f"{kind}: {number} ({cause})")
        lines = [
            f"{self.title}: {self.images:,} images ({self.background:,} without objects), "
            f"{sum(self.counts.values()):,} boxes, {self.ignored:,} crowd or difficult",
            *(f"  {name:<{width}} {count:>9,}" for name, count in present.items()),
            *([f"  No boxes of: {absent}"] if absent else []),
            *(f"  {file}: {'; '.join(notes)}" for file, notes in by_file.items()),
            *(f"  In all, {kind}: {total:,}" for kind, total in self.totals.items()),
        ]
        return "\n".join(lines)


def check_labels(
    labels: Labels, sizes: np.ndarray, unusable: Mapping[int, str], title: str
) -> tuple[Dataset, np.ndarray]:
    """Check against the real `sizes` [I, 2], leaving out the `unusable` images (with causes).

    Also returns the position in `labels` of each image that the dataset kept.
    """
    problems = list(labels.problems)
    problems += [Problem(labels.images[i], "images left out", why) for i, why in unusable.items()]
    usable = np.ones(len(sizes), bool)
    usable[list(unusable)] = False
    scales = _fit_sizes(labels, sizes, usable, problems)

    def note(rows: np.ndarray, kind: str, cause: str) -> None:
        for image, number in Counter(boxes.images[rows].tolist()).items():
            problems.append(Problem(labels.files[image], kind, cause, number))

    boxes = labels.boxes[np.argsort(labels.boxes.images, kind="stable")]
    boxes = boxes[usable[boxes.images]]
    scale = scales[boxes.images]
    corners = boxes.corners * np.tile(scale, 2)
    inside = corners.clip(0, np.tile(sizes[boxes.images], 2))
    finite, known = np.isfinite(corners).all(1), boxes.classes > 0
    sound = finite & known & (inside[:, 2:] - inside[:, :2] > _ROUNDING).all(1)
    note(~finite, "boxes dropped", "no four finite coordinates")
    note(finite & ~known, "boxes dropped", "class is not listed")
    note(finite & known & ~sound, "boxes dropped", "no area inside the image")
    note(sound & (abs(inside - corners) > _ROUNDING).any(1), "boxes clipped", "past the edge")

    kept = np.flatnonzero(usable)
    boxes = replace(
        boxes, images=kept.searchsorted(boxes.images), areas=boxes.areas * scale.prod(1)
    )
    repaired = replace(boxes, corners=inside)[sound]
    scored = (
        replace(boxes, corners=corners)[finite & known] if labels.format == "COCO" else repaired
    )
    objects = repaired[~repaired.ignored]
    counts = np.bincount(objects.classes, minlength=len(labels.names) + 1)[1:].tolist()
    check = LabelCheck(
        title=title,
        images=len(kept),
        background=len(kept) - len(np.unique(objects.images)),
        ignored=int(repaired.ignored.sum()),
        counts=dict(zip(labels.names, counts, strict=True)),
        problems=problems,
    )
    images = [labels.images[i] for i in kept.tolist()]
    return Dataset(labels.names, labels.ids, images, sizes[kept], repaired, scored, check), kept


def _fit_sizes(
    labels: Labels, sizes: np.ndarray, usable: np.ndarray, problems: list[Problem]
) -> np.ndarray:
    """The scale [I, 2] from labels to pixels. Clears `usable` for images of another shape."""
    if labels.format == "YOLO":
        return sizes.astype(float)
    stated = np.where((labels.sizes > 0).all(1, keepdims=True), labels.sizes, sizes.clip(1))
    scales = sizes / stated
    for i in np.flatnonzero(usable & (scales != 1).any(1)).tolist():
        cause = "labelled at {:g}×{:g}, but it is {}×{} upright".format(*stated[i], *sizes[i])
        # Boxes follow a resize. After a turn or a crop there is no telling where they belong.
        usable[i] = scales[i].max() < 1.02 * scales[i].min()
        kind = "images rescaled" if usable[i] else "images left out"
        problems.append(Problem(labels.files[i], kind, cause))
    return scales
