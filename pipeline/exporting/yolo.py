"""A YOLO dataset: `data.yaml`, `images/train` and `labels/train`."""

import hashlib
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import yaml

from pipeline import storage
from pipeline.datasets import files
from pipeline.errors import UsageError
from pipeline.evaluation.paths import file_name
from pipeline.exporting.writing import lines, run_together, scoring
from pipeline.sources import read_images, read_shard
from pipeline.tables import Output

_BATCH = 256  # images held in memory at a time


def write(
    output: Output, root: str, min_score: float, *, copy_images: bool
) -> tuple[int, list[str]]:
    if storage.stat(root) or storage.names(root):
        raise UsageError(f"{root} is not empty; labels there could be lost, so choose a new folder")
    names, taken, count, unread = output.model["labels"], set[str](), 0, list[str]()
    for part in output.parts:
        images = output.read("images", part).filter(pc.field("status") == "ok")
        detections = scoring(output.read("detections", part), min_score)
        addresses = images["image"].to_pylist()
        texts = dict(zip(addresses, _label_texts(images, detections, names), strict=True))
        pictures = _pictures(images) if copy_images else ((image, b"") for image in addresses)
        while batch := list(islice(pictures, _BATCH)):
            contents = {}
            for image, picture in batch:
                if (text := texts.pop(image, None)) is not None:
                    stem, suffix = _free_name(image, taken)
                    contents[f"{root}/labels/train/{stem}.txt"] = text
                    contents |= {f"{root}/images/train/{stem}{suffix}": picture} if picture else {}
                    count += text.count(b"\n")
            _write_all(contents)
        unread += texts
    if unread and not taken:
        raise UsageError(f"cannot read the images, such as {unread[0]}; try --no-images")
    # Last, so that an export that was cut short does not pass for a dataset.
    config = {"train": "images/train", "names": dict(enumerate(names))}
    storage.write(f"{root}/data.yaml", yaml.safe_dump(config, allow_unicode=True).encode())
    return count, [f"Left out {len(unread):,} unreadable images, such as {a}" for a in unread[:1]]


def _pictures(images: pa.Table) -> Iterator[tuple[str, bytes]]:
    """The files of those `images` that can still be read. Each shard is read through once."""
    loose = images.filter(pc.field("shard").is_null())["image"].to_pylist()
    for start in range(0, len(loose), _BATCH):
        yield from read_images((image, None) for image in loose[start : start + _BATCH]).items()
    for shard in images["shard"].unique().drop_null().to_pylist():
        members = read_shard(storage.Entry(shard, 0, ""))
        yield from ((member.address, member.data) for member in members if member.data)


def _label_texts(images: pa.Table, detections: pa.Table, names: list[str]) -> Iterator[bytes]:
    """The label file of each image in turn. It is empty for an image without boxes."""
    owners = pc.index_in(detections["image"], images["image"]).to_numpy()
    order = np.argsort(owners, kind="stable")
    owners, detections = owners[order], detections.drop_columns("image").take(order)
    width, height = (images[side].to_numpy()[owners] for side in ("width", "height"))
    x1, y1, x2, y2 = (
        detections[name].to_numpy().astype(float) for name in ("x1", "y1", "x2", "y2")
    )
    shape = (x1 + x2) / 2 / width, (y1 + y2) / 2 / height, (x2 - x1) / width, (y2 - y1) / height
    numbers = [piece for side in shape for piece in (" ", side.astype(np.float32))]
    rows = lines(pc.index_in(detections["label"], pa.array(names)), *numbers, "\n")
    ends = np.r_[0, np.cumsum(pc.binary_length(rows).to_numpy())]
    cuts, text = ends[owners.searchsorted(range(len(images) + 1))].tolist(), run_together(rows)
    return (text[start:end].to_pybytes() for start, end in pairwise(cuts))


def _free_name(image: str, taken: set[str]) -> tuple[str, str]:
    """A plain file name that no other image has, even on a disk that ignores case."""
    suffix = files.suffix(image) if files.is_image(image) else ""
    name = file_name(image) if suffix else files.name(image)  # else a row of a Parquet shard
    stem = re.sub(r"[^\w. -]|^\.", "_", name[: len(name) - len(suffix)])[:56]
    if not stem or stem.casefold() in taken or stem == "classes":
        stem += "-" + hashlib.sha256(image.encode()).hexdigest()[:12]
    taken.add(stem.casefold())
    return stem, suffix or ".jpg"


def _write_all(contents: dict[str, bytes]) -> None:
    with ThreadPoolExecutor(storage.CONNECTIONS) as pool:
        list(pool.map(storage.write, contents, contents.values()))
