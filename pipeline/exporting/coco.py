"""COCO results: a JSON list of boxes, which `pycocotools.COCO.loadRes` reads."""

import json
from collections.abc import Iterable, Iterator

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.datasets import files
from pipeline.evaluation import Pairing
from pipeline.exporting.writing import as_text, lines, run_together, scoring, whole_file
from pipeline.metrics import match_names
from pipeline.tables import Output


def write(output: Output, address: str, min_score: float) -> tuple[int, list[str]]:
    """With the model's category ids, and a second file that says which id is which image."""
    ids = _numbers_in_names(output)
    index = f"{address.removesuffix('.json')}.images.json"
    classes = zip(output.model["label_ids"], output.model["labels"], strict=True)
    categories = json.dumps([{"id": id, "name": name} for id, name in classes])

    def parts() -> Iterator[pa.Table]:
        start, comma = 0, b""
        for part in output.parts:
            images = _processed(output, part, ["image", "width", "height"])
            own = np.arange(start, start + len(images))
            own = own + 1 if ids is None else ids[own]
            start += len(images)
            if len(images):
                listed = images.rename_columns({"image": "file_name"}).append_column("id", [own])
                file.write(comma + msgspec.json.encode(listed.to_pylist())[1:-1])
                comma = b","
            table = output.read("detections", part)
            image_ids = pa.array(own).take(pc.index_in(table["image"], images["image"]))
            yield table.append_column("image_id", image_ids)

    with whole_file(index) as file:
        file.write(f'{{"info":{{}},"annotations":[],"categories":{categories},"images":['.encode())
        count = _write_results(parts(), address, min_score)
        file.write(b"]}\n")
    origin = "count from 1" if ids is None else "are the numbers in the file names"
    return count, [f"Image ids {origin}; {index} lists them. For a dataset's ids, pass --dataset."]


def write_paired(pairing: Pairing, address: str, min_score: float) -> tuple[int, list[str]]:
    """With a dataset's own image and category ids, leaving out what it does not have."""
    labels, names = pairing.labels, pairing.output.model["labels"]
    stated = labels.image_ids or [_id_in_name(image) for image in labels.images]
    image_ids = pa.array([json.dumps(stated[i]) for i in pairing.positions])
    known = [labels.ids[p - 1] if p else None for p in match_names(names, labels.names)]

    def parts() -> Iterator[pa.Table]:
        for positions, table in pairing.detections():
            ids = pa.array(known, pa.int64()).take(pc.index_in(table["label"], pa.array(names)))
            table = table.drop_columns("label_id").append_column("label_id", ids)
            yield table.append_column("image_id", image_ids.take(positions)).filter(ids.is_valid())

    left_out = {
        "Labelled images without results": len(labels.images) - len(pairing.dataset),
        "Images left out, as the split lacks them": pairing.unlabelled,
        "Classes left out, as the dataset lacks them": known.count(None),
    }
    count = _write_results(parts(), address, min_score)
    return count, [f"{what}: {number:,}" for what, number in left_out.items() if number]


def _write_results(parts: Iterable[pa.Table], address: str, min_score: float) -> int:
    count = 0
    with whole_file(address) as file:
        file.write(b"[")
        for rows, text in as_text((scoring(part, min_score) for part in parts), _as_json):
            file.write(text if count else text[1:])  # no comma before the first
            count += rows
        file.write(b"\n]\n")
    return count


def _as_json(rows: pa.RecordBatch) -> pa.Buffer:
    x, y = rows["x1"], rows["y1"]
    ids = ',\n{"image_id":', rows["image_id"], ',"category_id":', rows["label_id"]
    box = x, ",", y, ",", pc.subtract(rows["x2"], x), ",", pc.subtract(rows["y2"], y)
    return run_together(lines(*ids, ',"bbox":[', *box, '],"score":', rows["score"], "}"))


def _processed(output: Output, part: str, columns: list[str]) -> pa.Table:
    images = output.read("images", part, [*columns, "status"])
    return images.filter(pc.field("status") == "ok").select(columns)


def _numbers_in_names(output: Output) -> np.ndarray | None:
    """Each processed image's number, if all are named as in COCO (`000139.jpg`) and differ."""
    numbers = []
    for part in output.parts:
        images = _processed(output, part, ["image"])["image"]
        found = pc.extract_regex(images, r"[/#](?P<id>[0-9]{1,15})\.\w+$")
        if found.null_count:
            return None
        numbers.append(pc.struct_field(found, "id").cast(pa.int64()).to_numpy())
    ids = np.concatenate(numbers)
    return ids if len(np.unique(ids)) == len(ids) else None


def _id_in_name(address: str) -> int | str:
    """What converters from VOC and YOLO take as an image's id."""
    stem = files.stem(address)
    return int(stem) if stem.isdecimal() else stem
