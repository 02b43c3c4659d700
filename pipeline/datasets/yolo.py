"""YOLO: a text file for each image, with classes and splits in a YAML file or by convention."""

import posixpath
from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np
import yaml

from pipeline import storage
from pipeline.datasets import files
from pipeline.datasets.labels import SPLIT_NAMES, WHOLE, Boxes, Labels, Splits, tidy
from pipeline.errors import UsageError
from pipeline.retries import Missing

Names = dict[int, str]
Row = tuple[float, float, float, float, float]  # class, x1, y1, x2, y2


def open_config(address: str) -> Splits:
    """The splits that an Ultralytics YAML file names; none if it is some other YAML file."""
    try:
        # The base loader keeps every value as text: `no` and `007` are class names.
        config = yaml.load(files.read_text(address).expandtabs(2), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise UsageError(f"{address} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(config, dict) or not config.keys() & {"names", "nc"}:
        return {}
    keys = [key for usual in SPLIT_NAMES.values() for key in usual]
    keys = [key for key in keys if config.get(key, "") not in ("", "null", "~", [])]
    return {key: partial(_read_configured, address, config, key) for key in keys}


def find_splits(root: str, addresses: list[str]) -> Splits:
    """Without a YAML file: a list of class names, as Darknet and most labelling tools write."""
    lists = [a for a in addresses if files.name(a) == "classes.txt" or files.suffix(a) == ".names"]
    if not lists:
        return {}
    groups = defaultdict(list)
    for image in filter(files.is_image, addresses):
        groups[files.split_folder(root, image) or WHOLE].append(image)
    if not (names := dict(enumerate(files.read_lines(address := min(lists, key=len))))):
        raise UsageError(f"{address} names no class")
    return {split: partial(_read, names, images) for split, images in groups.items()}


def _read_configured(address: str, config: dict[str, Any], split: str) -> Labels:
    def exists(place: str) -> object:
        return storage.stat(place) or storage.names(place)

    here = files.parent(address)
    folders = [*files.locate([config.get("path") or "."], [here], exists), here]
    images = []
    for path in config[split] if isinstance(config[split], list) else [config[split]]:
        [place] = files.locate([path], folders, exists, keep=2)
        if storage.stat(place):
            images += files.locate(files.read_lines(place), [files.parent(place), *folders])
        elif exists(place):
            images += filter(files.is_image, files.files_under(place))
        else:
            raise UsageError(f"{address} puts the {split} images in {path}, which does not exist")
    return _read(_names(address, config), list(dict.fromkeys(images)), "kpt_shape" in config)


def _names(address: str, config: dict[str, Any]) -> Names:
    try:
        names = config.get("names") or [str(i) for i in range(int(config.get("nc", 0)))]
        if isinstance(names, str):
            names = files.read_lines(*files.locate([names], [files.parent(address)]))
        pairs = names.items() if isinstance(names, dict) else enumerate(names)
        return dict(sorted((int(id), name.strip()) for id, name in pairs))
    except (ValueError, AttributeError):
        raise UsageError(f"{address}: `names` must be a list, or map numbers to names") from None


def _read(names: Names, images: list[str], keypoints: bool = False) -> Labels:
    names = {id: tidy(name) for id, name in names.items()}
    texts, rows = _label_files(images, keypoints)
    orphans = _orphans(texts)  # kept, so that the check reports their images as missing
    rows += files.for_each(partial(_parse, keypoints=keypoints), orphans)
    lost = [_swap_folder(text, "labels", "images").removesuffix("txt") + "jpg" for text in orphans]

    ids = {name: id for id, name in reversed(names.items())}  # a repeated name keeps its first id
    unique = {name: i for i, name in enumerate(dict.fromkeys(names.values()), 1)}
    position = {float(id): unique[name] for id, name in names.items()}
    table = np.array([row for found in rows for row in found or ()]).reshape(-1, 5)
    return Labels(
        format="YOLO",
        names=tuple(unique),
        ids=tuple(ids[name] for name in unique),
        images=images + lost,
        files=texts + orphans,
        sizes=np.zeros((len(rows), 2)),
        boxes=Boxes.of(
            [i for i, found in enumerate(rows) for _ in found or ()],
            table[:, 1:],
            [position.get(id, 0) for id in table[:, 0].tolist()],
        ),
    )


def _label_files(images: list[str], keypoints: bool) -> tuple[list[str], list[list[Row] | None]]:
    """Each image's label file and its rows: under `labels` in place of `images`, or beside it."""
    beside = [posixpath.splitext(image)[0] + ".txt" for image in images]
    apart = [_swap_folder(text, "images", "labels") for text in beside]
    for texts in apart, beside:
        rows = files.for_each(partial(_parse, keypoints=keypoints), texts)
        if not images or any(found is not None for found in rows):
            return texts, rows
    raise UsageError(f"no image has a label file; the first would be {apart[0]}")


def _swap_folder(address: str, old: str, new: str) -> str:
    return f"/{new}/".join(address.rsplit(f"/{old}/", 1))


def _orphans(texts: list[str]) -> list[str]:
    """Label files beside `texts` whose image exists nowhere, not even in another split."""
    orphans = []
    for folder in sorted({files.parent(text) for text in texts if "/labels/" in text}):
        pictures = storage.names(_swap_folder(f"{folder}/", "labels", "images").rstrip("/"))
        known = {*map(files.stem, filter(files.is_image, pictures)), "classes"}
        strays = (n for n in storage.names(folder) if n.endswith(".txt") and n[:-4] not in known)
        orphans += [f"{folder}/{name}" for name in strays if not name.startswith(".")]
    return sorted(set(orphans) - set(texts))


def _parse(address: str, keypoints: bool) -> list[Row] | None:
    try:
        lines = files.read_text(address).splitlines()
    except Missing:
        return None  # the format's way to say "no objects"
    rows = []
    for number, line in enumerate(lines, 1):
        try:
            if values := _numbers(line):
                rows.append(_row(values[:5] if keypoints else values))
        except ValueError as error:
            raise UsageError(f"{address}, line {number}: {error}: {line[:80]!r}") from None
    return rows


def _numbers(line: str) -> list[float]:
    fields = line.partition("#")[0].replace(";", " ").split()
    if "," in line:  # commas part the values if nothing else does; otherwise they are decimal
        parted = [field.strip(",").replace(",", ".") for field in fields if field.strip(",")]
        fields = parted if len(parted) >= 5 else " ".join(fields).replace(",", " ").split()
    try:
        return list(map(float, fields))
    except ValueError:
        raise ValueError("expected only numbers, as in `class x y width height`") from None


def _row(values: list[float]) -> Row:
    if len(values) < 5:
        raise ValueError("expected `class x y width height`")
    id, x, y, width, height, *rest = values
    if x > 2 or y > 2:
        raise ValueError("positions must be fractions of the image's size, not pixels")
    if len(rest) < 2:  # a sixth value is a detector's score
        return id, x - width / 2, y - height / 2, x + width / 2, y + height / 2
    outline = values[1 : len(values) - 1 + len(values) % 2]  # a polygon, or a rotated box
    xs, ys = outline[::2], outline[1::2]
    return id, min(xs), min(ys), max(xs), max(ys)
