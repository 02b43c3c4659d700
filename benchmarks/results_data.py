"""Seeded data for `benchmarks.results`: python -m benchmarks.results_data FOLDER SCALE"""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image

from pipeline import export
from pipeline.tables.writing import write_part

NAMES = [f"class {number}" for number in range(1, 81)]
MODEL = {"labels": NAMES, "label_ids": list(range(1, 81))}
WIDTH, HEIGHT = 640, 480
rng = np.random.default_rng(0)


def objects(images: int, each: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The image, class and box (x, y, w, h) of each object, in image order."""
    count = round(images * each)
    sides = np.exp(rng.uniform(2, 6, (count, 2)))
    boxes = np.c_[rng.random((count, 2)) * ([WIDTH, HEIGHT] - sides), sides].round(2)
    classes = 1 + (80 * rng.random(count) ** 3).astype(int)
    return np.sort(rng.integers(images, size=count)), classes, boxes


def write_coco(file: Path, images: int, owners, classes, boxes) -> None:
    """As in COCO's own files, most of the bytes are outlines."""
    outline = [rng.uniform(0, HEIGHT, 56).round(2).tolist()]
    size = {"width": WIDTH, "height": HEIGHT}
    rows = zip(owners.tolist(), classes.tolist(), boxes.tolist(), strict=True)
    labels = {
        "info": {},
        "images": [{"id": i, "file_name": f"{i}.jpg"} | size for i in range(images)],
        "categories": [{"id": id, "name": name} for id, name in enumerate(NAMES, 1)],
        "annotations": [
            {"segmentation": outline, "id": id, "image_id": image, "category_id": category}
            | {"bbox": box, "area": box[2] * box[3], "iscrowd": 0}
            for id, (image, category, box) in enumerate(rows, 1)
        ],
    }
    file.write_text(json.dumps(labels))


def write_voc(folder: Path, images: int, owners, classes, boxes) -> None:
    box = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
    texts = [f"<annotation><filename>{i}.jpg</filename>{size}" for i in range(images)]
    for image, category, (x, y, w, h) in zip(owners, classes, boxes.astype(int), strict=True):
        corners = box.format(x + 1, y + 1, x + w, y + h)
        texts[image] += f"<object><name>c{category}</name><bndbox>{corners}</bndbox></object>"
    folder.mkdir(parents=True)
    for image, text in enumerate(texts):
        (folder / f"{image}.xml").write_text(f"{text}</annotation>")


def write_yolo(folder: Path, images: int, owners, classes, boxes) -> None:
    texts = [""] * images
    shapes = np.c_[boxes[:, :2] + boxes[:, 2:] / 2, boxes[:, 2:]] / ([WIDTH, HEIGHT] * 2)
    for image, category, shape in zip(owners, classes, shapes.tolist(), strict=True):
        texts[image] += "{} {:.6f} {:.6f} {:.6f} {:.6f}\n".format(category - 1, *shape)
    (folder / "labels").mkdir()
    for image, text in enumerate(texts):
        (folder / f"labels/{image}.txt").write_text(text)
    (folder / "data.yaml").write_text(f"train: images\nnc: 80\nnames: {NAMES}\n")


def write_run(output: Path, pictures: Path, images: int, truth, each: int) -> None:
    """`each` boxes an image: a near miss of every true object, and false alarms."""
    alarms = objects(images, each - len(truth[0]) / images)
    near = (truth[0], truth[1], truth[2] * rng.normal(1, 0.02, truth[2].shape))
    owners, classes, boxes = (np.concatenate(pair) for pair in zip(near, alarms, strict=True))
    scores = np.r_[rng.beta(4, 2, len(near[0])), rng.beta(1, 5, len(alarms[0]))] * 0.95 + 0.05
    addresses = pa.array([f"{pictures}/{i}.jpg" for i in range(images)])
    counts, order = np.bincount(owners, minlength=images), np.argsort(owners, kind="stable")
    for first in range(0, images, 10_000):
        own = addresses[first : first + 10_000]
        rows = order[slice(*owners[order].searchsorted([first, first + len(own)]))]
        fixed = {"status": "ok", "width": WIDTH, "height": HEIGHT}
        table = {name: pa.repeat(value, len(own)) for name, value in fixed.items()}
        table |= {"image": own, "num_detections": counts[first : first + len(own)]}
        x, y, w, h = boxes[rows].astype(np.float32).T
        found = {"image": addresses.take(owners[rows]), "x1": x, "y1": y, "x2": x + w, "y2": y + h}
        found |= {"score": scores[rows].astype(np.float32), "label_id": classes[rows]}
        found |= {"label": pa.array(NAMES).take(classes[rows] - 1)}
        write_part(str(output), pa.table(table), pa.table(found), MODEL)


def write_photos(folder: Path, images: int) -> None:
    """Hard links to a few files stand in for a dataset's photos."""
    (folder / "images").mkdir()
    picture = Image.fromarray(rng.integers(0, 256, (HEIGHT // 4, WIDTH // 4, 3), np.uint8))
    for i in range(images):
        if i % 10_000:
            os.link(folder / f"images/{i - 1}.jpg", folder / f"images/{i}.jpg")
        else:
            picture.resize((WIDTH, HEIGHT)).save(folder / f"images/{i}.jpg", quality=85)
    picture.resize((6000, 4000)).save(folder / "large.jpg", quality=92)


def main(folder: Path, scale: float) -> None:
    train, val, nightly = (max(60, round(images * scale)) for images in (120_000, 5000, 100_000))
    write_photos(folder, train)
    labelled = objects(train, 860 / 120)
    write_coco(folder / "train.json", train, *labelled)
    write_voc(folder / "voc/Annotations", train, *labelled)
    write_yolo(folder, train, *labelled)
    for name, images in ("val", val), ("large-val", 10 * val):
        truth = objects(images, 7.4)
        write_coco(folder / f"{name}.json", images, *truth)
        write_run(folder / name, folder / "images", images, truth, 100)
        export(folder / name, folder / f"{name}-results.json")
    write_run(folder / "small", folder / "images", 50, objects(50, 1), 2)
    write_run(folder / "nightly", folder / "images", nightly, objects(nightly, 7), 100)


if __name__ == "__main__":
    main(Path(sys.argv[1]), float(sys.argv[2]))
