"""Boxes and their names, drawn on a picture."""

import zlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFont

# Bright enough to stand out on photos and to carry black text.
_PALETTE = (
    "#ff6b6b", "#4dd4ff", "#ffd43b", "#69f0ae", "#f78fff", "#ffa94d",
    "#91a7ff", "#c0eb4a", "#ff9ebb", "#3be8d4", "#c9a2ff", "#f5f5f5",
)  # fmt: skip


def draw_boxes(
    pixels: np.ndarray, boxes: ArrayLike, labels: Sequence[str], scores: ArrayLike | None = None
) -> Image.Image:
    """A copy of uint8 `pixels` [h, w, 3] with `boxes` [n, 4] (x1, y1, x2, y2) drawn and named."""
    picture = Image.fromarray(pixels)
    corners = np.asarray(boxes, float).reshape(-1, 4).tolist()
    captions, order = list(labels), list(range(len(corners)))
    if scores is not None:
        captions = [f"{n} {s:.0%}" for n, s in zip(labels, np.asarray(scores), strict=True)]
        order = np.argsort(np.asarray(scores)).tolist()  # the surest ends on top

    line = max(1, round(sum(picture.size) / 500))
    font = ImageFont.load_default(max(10, round(sum(picture.size) / 90)))
    colors, draw = _colors(labels), ImageDraw.Draw(picture)
    for i in order:
        draw.rounded_rectangle(corners[i], radius=line, outline=colors[labels[i]], width=line)
    for i in order:  # captions after boxes, so that no line crosses one
        caption = " ".join(captions[i].split())
        width = font.getlength(caption) + 4 * line
        height = font.getbbox("Ag")[3] + line
        left = max(0, min(corners[i][0], picture.width - width))
        top = corners[i][1] + line - height
        top = top if top >= 0 else max(0, corners[i][1])  # inside, when there is no room above
        draw.rounded_rectangle((left, top, left + width, top + height), line, colors[labels[i]])
        draw.text((left + 2 * line, top), caption, "black", font)
    return picture


def _colors(labels: Sequence[str]) -> dict[str, str]:
    """A class keeps its colour from picture to picture, unless another here already has it."""
    colors: dict[str, str] = {}
    for name in sorted(set(labels)):
        first = zlib.crc32(name.encode()) % len(_PALETTE)
        choices = _PALETTE[first:] + _PALETTE[:first]
        colors[name] = next((c for c in choices if c not in colors.values()), choices[0])
    return colors
