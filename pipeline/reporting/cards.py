"""Pictures for the page: which to show, and each one's thumbnail with its boxes placed."""

import base64
import io
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from model import ImageError, decode_image
from pipeline.evaluation import Pairing
from pipeline.metrics import Metrics
from pipeline.sources import read_images
from pipeline.tables import Output

_THUMBNAIL = 560
_MISTAKES = 8  # of each kind
_WITHOUT_BOXES = 4


class Box(NamedTuple):
    corners: Sequence[float]  # x1, y1, x2, y2
    label: str
    score: float | None  # None for a labelled object
    focus: bool = False


@dataclass(frozen=True)
class Subject:
    image: str
    shard: str | None
    width: int
    height: int
    boxes: list[Box]


class Card(NamedTuple):
    image: str
    jpeg: str  # base64
    aspect: float
    boxes: list[Box]  # corners in percent of the thumbnail


def gallery(output: Output, showable: pa.Table, count: int) -> list[Subject]:
    """Take turns among the classes, so that rare ones appear, and add some images without boxes."""
    rng, chosen = np.random.default_rng(0), dict[str, str]()
    classes = pc.index_in(showable["label"], showable["label"].unique()).to_numpy()
    # A random order that favours high scores; then each class's first, each one's second...
    order = np.lexsort(
        (rng.exponential(size=len(classes)) / showable["score"].to_numpy() ** 4, classes)
    )
    turns = np.arange(len(order)) - classes[order].searchsorted(classes[order])
    for row in order[np.argsort(turns, kind="stable")].tolist():
        if len(chosen) >= count:
            break
        chosen[showable["image"][row].as_py()] = showable["part"][row].as_py()

    shown, subjects, blank = pa.array(chosen, pa.string()), {}, list[Subject]()
    for part in sorted(set(chosen.values())) or output.parts[:8]:
        images = output.read("images", part).filter(pc.field("status") == "ok")
        for row in images.filter(pc.field("image").isin(shown)).to_pylist():
            subjects[row["image"]] = _subject(row, [])
        empty = images[:2000].filter(pc.field("num_detections") == 0)[:count]
        blank += [_subject(row, []) for row in empty.to_pylist()]
    for row in showable.filter(pc.field("image").isin(shown)).sort_by("score").to_pylist():
        corners = [row[name] for name in ("x1", "y1", "x2", "y2")]
        subjects[row["image"]].boxes.append(Box(corners, row["label"], row["score"]))
    blank = blank[: max(count - len(chosen), min(_WITHOUT_BOXES, count // 8))]
    return [subjects[image] for image in chosen][: count - len(blank)] + blank


def mistakes(pairing: Pairing, metrics: Metrics) -> tuple[list[Subject], list[Subject]]:
    """The largest objects that nothing matched, and the surest detections that match nothing."""
    truth, found, (hits, matched) = pairing.dataset.scored, metrics.predictions, metrics.outcomes
    names = pairing.dataset.labels

    def subject(image: int, missed: int = -1, false: int = -1) -> Subject:
        boxes = [
            Box(truth.corners[i].tolist(), names[truth.classes[i] - 1], None, i == missed)
            for i in np.flatnonzero(truth.images == image)
        ] + [
            Box(found.boxes[i].tolist(), names[found.classes[i] - 1], found.scores[i], i == false)
            for i in np.flatnonzero(found.images == image)
            if i == false or found.scores[i] >= 0.5
        ]
        return _subject(pairing.rows[image : image + 1].to_pylist()[0], boxes)

    def worst(wrong: np.ndarray, badness: np.ndarray, images: np.ndarray) -> list[int]:
        rows = np.flatnonzero(wrong)
        rows = rows[np.argsort(-badness[rows], kind="stable")]
        return rows[np.sort(np.unique(images[rows], return_index=True)[1])][:_MISTAKES].tolist()

    decoded = pc.equal(pairing.rows["status"], "ok").to_numpy()[truth.images]
    areas = (truth.corners[:, 2:] - truth.corners[:, :2]).prod(1)
    shares = areas / pairing.dataset.sizes.prod(1)[truth.images]
    misses = worst((matched == 0) & decoded, shares, truth.images)
    alarms = worst(hits == 0, found.scores, found.images)
    return (
        [subject(truth.images[i], missed=i) for i in misses],
        [subject(found.images[i], false=i) for i in alarms],
    )


def render(*groups: list[Subject]) -> list[list[Card]]:
    """A card for each subject whose image can still be read, and is still the same size."""
    files = read_images(list({(s.image, s.shard) for group in groups for s in group}))
    with ThreadPoolExecutor(4) as pool:
        cards = [pool.map(lambda s: _card(s, files.get(s.image, b"")), group) for group in groups]
        return [list(filter(None, group)) for group in cards]


def _subject(row: dict, boxes: list[Box]) -> Subject:
    return Subject(row["image"], row["shard"], row["width"], row["height"], boxes)


def _card(subject: Subject, data: bytes) -> Card | None:
    try:
        pixels = decode_image(data)
    except ImageError:
        return None
    if pixels.shape[:2] != (subject.height, subject.width):
        return None
    left, top, right, bottom = _window(subject)
    step = max(
        1, max(right - left, bottom - top) // (3 * _THUMBNAIL)
    )  # spares copying a large photo
    picture = Image.fromarray(pixels[top:bottom:step, left:right:step])
    picture.thumbnail((_THUMBNAIL, _THUMBNAIL))
    picture.save(jpeg := io.BytesIO(), "JPEG", quality=80)
    origin, size = np.array([left, top] * 2), np.array([right - left, bottom - top] * 2)
    boxes = [
        b._replace(corners=((b.corners - origin) / size * 100).tolist()) for b in subject.boxes
    ]
    encoded = base64.b64encode(jpeg.getvalue()).decode()
    return Card(subject.image, encoded, (right - left) / (bottom - top), boxes)


def _window(subject: Subject) -> list[int]:
    """The whole image, or the surroundings of the box in focus."""
    size = np.array([subject.width, subject.height])
    focus = next((np.array(box.corners) for box in subject.boxes if box.focus), None)
    if focus is None:
        return [0, 0, *size.tolist()]
    span = np.minimum(max(2 * (focus[2:] - focus[:2]).max(), 96) * np.array([4 / 3, 1]), size)
    start = ((focus[:2] + focus[2:] - span) / 2).clip(0, size - span)
    return np.r_[start, start + span].round().astype(int).tolist()
