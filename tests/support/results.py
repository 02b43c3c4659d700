"""Small datasets and finished runs, made without a model."""

import io
import json

import numpy as np
import pyarrow as pa
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from pipeline import storage
from pipeline.tables import DETECTIONS, IMAGES
from pipeline.tables.writing import write_part

SIZE = (200, 100)


def picture(size=SIZE, kind="JPEG", **options):
    file = io.BytesIO()
    Image.new("RGB", size, "teal").save(file, kind, **options)
    return file.getvalue()


def write_files(root, files):
    """Text, bytes or JSON values by relative path. Returns the root's address."""
    for name, content in files.items():
        content = content if isinstance(content, str | bytes) else json.dumps(content)
        storage.write(f"{root}/{name}", content.encode() if isinstance(content, str) else content)
    return str(root)


def coco_labels(objects, categories, size=SIZE):
    """`objects` maps a file name to its (category id, [x, y, w, h], optional extra fields)."""
    images, annotations = [], []
    for image_id, (name, rows) in enumerate(objects.items(), 101):
        images.append({"id": image_id, "file_name": name, "width": size[0], "height": size[1]})
        for category, box, *extra in rows:
            row = {"id": len(annotations) + 1, "image_id": image_id, "category_id": category}
            row |= {"bbox": box, "area": box[2] * box[3], "iscrowd": 0}
            annotations.append(row | dict(*extra))
    listed = [{"id": id, "name": name} for id, name in categories.items()]
    return {"info": {}, "images": images, "annotations": annotations, "categories": listed}


def write_run(folder, found, labels, *, sizes=None, parts=1, **model):
    """`found` maps an image's address to its (label, corners, score) rows, or to its error."""
    model = {"labels": list(labels), "label_ids": list(range(1, len(labels) + 1))} | model
    ids = dict(zip(model["labels"], model["label_ids"], strict=True))
    for part in range(parts):
        images, detections = [], []
        for image, rows in list(found.items())[part::parts]:
            shard = image.partition(".tar#")[0] + ".tar" if ".tar#" in image else None
            row = {"image": image, "version": "1", "shard": shard}
            if isinstance(rows, str):
                images.append(row | {"status": "failed", "error": rows, "num_detections": 0})
                continue
            width, height = (sizes or {}).get(image, SIZE)
            row |= {"status": "ok", "width": width, "height": height, "num_detections": len(rows)}
            images.append(row)
            for label, corners, score in rows:
                values = (image, *corners, score, ids[label], label)
                detections.append(dict(zip(DETECTIONS.names, values, strict=True)))
        tables = pa.Table.from_pylist(images, IMAGES), pa.Table.from_pylist(detections, DETECTIONS)
        write_part(str(folder), *tables, model)
    return str(folder)


def noisy_run(folder, labels, image_folder, seed=0):
    """A middling detector's run on COCO `labels`, and the same boxes as COCO results."""
    rng = np.random.default_rng(seed)
    names = {category["id"]: category["name"] for category in labels["categories"]}
    address = {image["id"]: f"{image_folder}/{image['file_name']}" for image in labels["images"]}
    found, results = {image: [] for image in address.values()}, []
    for truth in labels["annotations"]:
        for _ in range(rng.integers(4)):
            x, y, w, h = truth["bbox"] + rng.normal(0, 0.08, 4) * np.tile(truth["bbox"][2:], 2)
            # Exact in float32, and with ties among the scores.
            x, y, w, h = (round(value * 8) / 8 for value in (x, y, max(w, 1), max(h, 1)))
            score = int(rng.integers(4, 64)) / 64
            id = truth["category_id"] if rng.random() < 0.8 else int(rng.choice(list(names)))
            found[address[truth["image_id"]]].append((names[id], (x, y, x + w, y + h), score))
            row = {"image_id": truth["image_id"], "category_id": id}
            results.append(row | {"bbox": [x, y, w, h], "score": score})
    sizes = {address[image["id"]]: (image["width"], image["height"]) for image in labels["images"]}
    return write_run(folder, found, sorted(names.values())[::-1], sizes=sizes, parts=3), results


def by_pycocotools(labels_file, results):
    truth = COCO(str(labels_file))
    truth.dataset.setdefault("info", {})
    evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation
