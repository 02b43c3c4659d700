"""Labelled sample pictures, painted from a seed, so that the demo needs no download."""

import colorsys
import io
import json
import math
from collections.abc import Callable, Mapping
from random import Random

from PIL import Image, ImageDraw

from pipeline import storage

WIDTH, HEIGHT = 256, 192
_ZOOM = 3  # painted larger, then reduced, for smooth edges
_SPRITE = 200  # each object is painted on a square of this side

Color = tuple[int, ...]
Box = tuple[int, int, int, int]  # x, y, width, height


def write_scenes(address: str, splits: Mapping[str, int] | None = None, seed: int = 0) -> None:
    """Write a COCO dataset: `annotations/SPLIT.json` and `images/SPLIT/*.jpg` for each split."""
    ids = {name: number for number, name in enumerate(_OBJECTS, 1)}
    for split, count in (splits or {"train": 600, "val": 100}).items():
        images, annotations = [], list[dict]()
        for number in range(1, count + 1):
            picture, objects = paint_scene(Random(f"{seed}/{split}/{number}"))
            name, file = f"{split}-{number:04}.jpg", io.BytesIO()
            picture.save(file, "JPEG", quality=92)
            storage.write(f"{address}/images/{split}/{name}", file.getvalue())
            images.append({"id": number, "file_name": name, "width": WIDTH, "height": HEIGHT})
            for label, box in objects:
                annotations.append(
                    {"id": len(annotations) + 1, "image_id": number, "category_id": ids[label]}
                    | {"bbox": box, "area": box[2] * box[3], "iscrowd": 0}
                )
        categories = [{"id": number, "name": name} for name, number in ids.items()]
        labels = {"images": images, "annotations": annotations, "categories": categories}
        storage.write(f"{address}/annotations/{split}.json", json.dumps(labels).encode())


def paint_scene(rng: Random) -> tuple[Image.Image, list[tuple[str, Box]]]:
    """A lakeside landscape, and the name and exact box of each object in it."""
    picture = _landscape(rng)
    placed: list[tuple[str, Box, Image.Image]] = []
    for label in rng.choices(list(_OBJECTS), k=rng.randint(5, 10)):
        paint, (highest, lowest) = _OBJECTS[label]
        sprite = Image.new("RGBA", (_SPRITE, _SPRITE))
        paint(ImageDraw.Draw(sprite), rng)
        sprite = sprite.crop(sprite.getbbox())
        if rng.random() < 0.5:
            sprite = sprite.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        scale = rng.uniform(32, 66) / max(sprite.size)
        width, height = round(sprite.width * scale), round(sprite.height * scale)
        top = max(2, round(rng.uniform(highest, lowest) * HEIGHT) - height)
        box = (rng.randint(1, WIDTH - width - 1), top, width, height)
        if not any(_hides(box, other) for _, other, _ in placed):
            placed.append((label, box, sprite.resize((width * _ZOOM, height * _ZOOM))))
    placed.sort(key=lambda item: item[1][1] + item[1][3])  # far to near
    for _, (x, y, _, _), sprite in placed:
        picture.paste(sprite, (x * _ZOOM, y * _ZOOM), sprite)
    return picture.reduce(_ZOOM), [(label, box) for label, box, _ in placed]


def _hides(a: Box, b: Box) -> bool:
    across, down = (min(a[i] + a[i + 2], b[i] + b[i + 2]) - max(a[i], b[i]) for i in (0, 1))
    return max(across, 0) * max(down, 0) > 0.15 * min(a[2] * a[3], b[2] * b[3])


def _color(hue: float, saturation: float, value: float) -> Color:
    return tuple(round(255 * c) for c in colorsys.hsv_to_rgb(hue % 1, saturation, value))


def _landscape(rng: Random) -> Image.Image:
    width, height = size = WIDTH * _ZOOM, HEIGHT * _ZOOM
    blue, green = rng.uniform(0.54, 0.64), rng.uniform(0.18, 0.3)
    horizon = _color(rng.choice([0.04, 0.1, 0.52, 0.95]), rng.uniform(0.15, 0.4), 1)
    zenith = _color(blue, rng.uniform(0.45, 0.7), rng.uniform(0.75, 0.95))
    fade = Image.linear_gradient("L").resize(size).point(lambda level: min(255, 2 * level))
    picture = Image.composite(Image.new("RGB", size, horizon), Image.new("RGB", size, zenith), fade)
    draw = ImageDraw.Draw(picture)

    sun = (rng.uniform(0, width), rng.uniform(0.1, 0.4) * height)
    draw.circle(sun, rng.uniform(25, 45), (255, 246, 205))
    for _ in range(rng.randint(1, 4)):
        x, y, r = rng.uniform(0, width), rng.uniform(0.05, 0.3) * height, rng.uniform(12, 24)
        draw.rounded_rectangle((x - 3 * r, y, x + 3 * r, y + 1.2 * r), r, (248, 250, 255))
        draw.circle((x - 0.8 * r, y), 1.15 * r, (248, 250, 255))
        draw.circle((x + 0.9 * r, y + 0.2 * r), 0.9 * r, (248, 250, 255))
    for level, swell, color in [
        (0.42, 0.06, _color(blue + 0.05, 0.25, 0.78)),
        (0.50, 0.03, _color(green + 0.04, 0.40, 0.72)),
        (0.60, 0.025, _color(green, 0.48, 0.80)),
        (0.76, 0.012, _color(0.12, 0.28, 0.95)),
        (0.78, 0.012, _color(blue - 0.03, 0.55, 0.80)),
    ]:
        phase, pace = rng.uniform(0, 7), rng.uniform(0.005, 0.013)
        waves = ((x, phase + pace * x) for x in range(0, width + 8, 8))
        edge = [
            (x, height * (level + swell * (math.sin(t) + math.sin(2.3 * t) / 3))) for x, t in waves
        ]
        draw.polygon([*edge, (width, height), (0, height)], color)
    for _ in range(14):
        x, y = rng.uniform(0, width), rng.uniform(0.82, 1) * height
        draw.line((x, y, x + rng.uniform(15, 50), y), _color(blue - 0.03, 0.35, 0.92), 3)
    return picture


def _balloon(draw: ImageDraw.ImageDraw, rng: Random) -> None:
    hue = rng.uniform(0.8, 1.14)
    stripes = (_color(hue, 0.78, 0.92), _color(hue + 0.1, rng.uniform(0.1, 0.6), 1))
    draw.line([(82, 145), (88, 180), (112, 180), (118, 145)], (80, 60, 50), 3)
    draw.rounded_rectangle((84, 174, 116, 199), 5, (130, 85, 50))
    for i, reach in enumerate((72, 54, 34, 12)):
        sides = [(100 - 0.87 * reach, 106), (100 + 0.87 * reach, 106)]
        neck = [(100 + 0.3 * reach, 156), (100 - 0.3 * reach, 156)]
        draw.polygon(sides + neck, stripes[i % 2])
        draw.ellipse((100 - reach, 0, 100 + reach, 142), stripes[i % 2])


def _house(draw: ImageDraw.ImageDraw, rng: Random) -> None:
    roof, eaves = _color(rng.uniform(-0.03, 0.05), 0.7, rng.uniform(0.5, 0.8)), rng.randint(85, 110)
    draw.rectangle((135, 45, 155, eaves), (110, 85, 80))
    draw.rectangle((22, eaves, 178, 199), _color(rng.uniform(0, 0.16), rng.uniform(0.05, 0.35), 1))
    draw.polygon([(0, eaves + 6), (100, 30), (199, eaves + 6)], roof)
    draw.rectangle((46, 136, 82, 199), (105, 70, 50))
    draw.rectangle((108, 132, 156, 172), (95, 150, 200))
    draw.line([(132, 132), (132, 172), (132, 152), (108, 152), (156, 152)], "white", 4)


def _sailboat(draw: ImageDraw.ImageDraw, rng: Random) -> None:
    draw.line((104, 0, 104, 170), (80, 60, 50), 5)
    draw.polygon([(98, 8), (98, 152), (22, 152)], (255, 253, 245))
    draw.polygon([(110, 30), (110, 152), (176, 152)], _color(rng.uniform(0.9, 1.15), 0.7, 1))
    hull = _color(rng.choice([0.0, 0.07, 0.63]), 0.75, rng.uniform(0.35, 0.65))
    draw.polygon([(8, 163), (194, 163), (162, 199), (34, 199)], hull)


def _tree(draw: ImageDraw.ImageDraw, rng: Random) -> None:
    hue, value, reach = rng.uniform(0.33, 0.45), rng.uniform(0.32, 0.45), rng.uniform(55, 75)
    draw.rectangle((90, 160, 110, 199), (100, 68, 45))
    for tier, (top, bottom) in enumerate([(70, 170), (32, 122), (0, 74)]):
        half = reach * (1 - 0.22 * tier)
        corners = [(100, top), (100 - half, bottom), (100 + half, bottom)]
        draw.polygon(corners, _color(hue, 0.7, value + 0.06 * tier))


# Each object's painter, and the band of the picture's height in which its foot stands.
_OBJECTS: dict[str, tuple[Callable[[ImageDraw.ImageDraw, Random], None], tuple[float, float]]] = {
    "balloon": (_balloon, (0.2, 0.48)),
    "house": (_house, (0.58, 0.74)),
    "sailboat": (_sailboat, (0.86, 0.99)),
    "tree": (_tree, (0.56, 0.75)),
}
