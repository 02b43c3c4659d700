import csv
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from pycocotools.coco import COCO

from pipeline import UsageError, evaluate, export, storage
from pipeline.datasets import open_dataset
from pipeline.exporting.writing import whole_file
from tests.pipeline.test_evaluation import DOG, random_labels
from tests.support.results import by_pycocotools, noisy_run, picture, write_files, write_run

CAT = ("cat", (0.25, 1, 200, 99.5), 0.3)
NAMES = ("cat", "dog")


def test_coco_results_with_a_datasets_ids_score_the_same_in_pycocotools(tmp_path):
    labels = random_labels(0)
    dataset = write_files(tmp_path, {"val.json": labels}) + "/val.json"
    output, results = noisy_run(tmp_path / "out", labels, "s3://moved")
    summary = export(output, tmp_path / "results.json", dataset=dataset)

    def ordered(rows):
        return sorted(rows, key=lambda row: (row["image_id"], row["bbox"]))

    assert ordered(json.loads(Path(summary.dest).read_text())) == ordered(results)
    assert summary.detections == len(results)
    assert by_pycocotools(dataset, summary.dest).stats[0] == evaluate(output, dataset).ap


@pytest.mark.parametrize(
    "images, ids",
    [(("/a/0042.jpg", "/s.tar#7.png"), {42, 7}), (("/a/7.jpg", "/b/7.jpg"), {1, 2})],
)
def test_coco_results_without_a_dataset_come_with_an_index(tmp_path, images, ids):
    found = {"/bad.jpg": "the file is empty", images[0]: [DOG], images[1]: [CAT]}
    output = write_run(tmp_path / "out", found, NAMES, parts=3, label_ids=[0, 90])
    export(output, f"{tmp_path}/new/", format="coco")
    index = COCO(tmp_path / "new/detections.images.json")
    boxes = index.loadRes(f"{tmp_path}/new/detections.json").anns.values()
    assert set(index.imgs) == ids
    assert {
        index.imgs[b["image_id"]]["file_name"]: (b["category_id"], b["bbox"]) for b in boxes
    } == {
        images[0]: (90, [20, 10, 40, 40]),
        images[1]: (0, [0.25, 1, 199.75, 98.5]),
    }


def test_yolo_labels_and_images_read_back_as_a_dataset(tmp_path):
    names = ["a/x.jpg", "b/x.jpg", "b/X.png", "images/.hidden.jpg", "empty.jpg"]
    root = write_files(tmp_path / "in", dict.fromkeys(names, picture()))
    with tarfile.open(tmp_path / "s.tar", "w") as tar:
        tar.add(f"{root}/a/x.jpg", "../up.jpg")
    found = {f"{root}/{name}": [CAT, ("no", *DOG[1:])] for name in names[:-1]}
    found |= {f"{tmp_path}/s.tar#../up.jpg": found[f"{root}/a/x.jpg"], f"{root}/empty.jpg": []}
    found |= {f"{root}/bad.jpg": "the file is empty", f"{root}/gone.jpg": [CAT]}
    output = write_run(tmp_path / "out", found, ("no", "cat"), parts=2)

    summary = export(output, tmp_path / "yolo", format="yolo")
    dataset = open_dataset(tmp_path / "yolo").read("train")
    assert summary.detections == 10 and "gone.jpg" in summary.notes[0]
    assert (len(dataset), dataset.labels, dataset.check.problems) == (6, ("no", "cat"), [])
    for sample in (sample for sample in dataset if "empty" not in sample.image):
        assert sample.classes.tolist() == [2, 1]
        np.testing.assert_allclose(sample.boxes, [CAT[1], DOG[1]], atol=1e-4)


def test_yolo_without_images_writes_only_labels(tmp_path):
    output = write_run(tmp_path / "out", {"/gone/a.jpg": [CAT, DOG]}, NAMES)
    with pytest.raises(UsageError, match="--no-images"):
        export(output, tmp_path / "yolo", format="yolo")
    export(output, tmp_path / "yolo", format="yolo", images=False, min_score=0.9)
    assert (tmp_path / "yolo/labels/train/a.txt").read_text() == "1 0.2 0.3 0.2 0.4\n"
    assert not (tmp_path / "yolo/images").exists()


def test_no_name_in_a_csv_starts_a_formula(tmp_path):
    names = ["=1+1", "+x", "-x", " @x", "\t=x", 'é, "b"\nc', "a;=1", "a-b=c"]
    found = {"/x;=2.jpg": [(name, *CAT[1:]) for name in names]}
    export(write_run(tmp_path / "out", found, names), tmp_path / "a.csv")
    with (tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    safe = ["'=1+1", "'+x", "'-x", "' @x", "'\t=x", 'é, "b"\nc', "a;'=1", "a-b=c"]
    assert [row["label"] for row in rows] == safe
    assert list(rows[0].values())[:7] == ["/x;'=2.jpg", "0.25", "1", "200", "99.5", "0.3", "1"]


def test_a_run_without_detections_gives_empty_files(tmp_path):
    image = write_files(tmp_path, {"a.jpg": picture()}) + "/a.jpg"
    output = write_run(tmp_path / "out", {image: []}, NAMES)
    for name, format in ("a.json", None), ("a.csv", None), ("yolo", "yolo"):
        assert export(output, tmp_path / name, format=format).detections == 0
    assert json.loads((tmp_path / "a.json").read_text()) == []
    assert (tmp_path / "a.csv").read_text("utf-8-sig") == "image,x1,y1,x2,y2,score,label_id,label\n"
    assert (tmp_path / "yolo/labels/train/a.txt").read_text() == ""


def test_an_unfinished_run_is_pointed_out(tmp_path):
    output = write_run(tmp_path / "out", {"/a.jpg": [DOG]}, NAMES)
    write_files(output, {"_rayrcnn/runs/1.json": {"status": "stopped"}})
    assert "'stopped', so images may be missing" in str(export(output, tmp_path / "a.csv"))


def test_from_a_bucket_to_a_bucket(s3):
    image = write_files(s3.url, {"in/a.jpg": picture()}) + "/in/a.jpg"
    output = write_run(f"{s3.url}/out", {image: [DOG]}, NAMES)
    export(output, f"{s3.url}/a [1].json")
    export(output, f"{s3.url}/yolo", format="yolo")
    assert json.loads(storage.read(f"{s3.url}/a [1].json"))[0]["score"] == 0.9
    assert evaluate(output, f"{s3.url}/yolo").ap == pytest.approx(1)


@pytest.mark.parametrize(
    "dest, options, message",
    [
        ("a.txt", {}, "choose a --format"),
        ("a.csv", {"min_score": 50}, "from 0 to 1"),
        ("a.csv", {"dataset": "x"}, "goes with --format coco"),
        ("out/detections/a.csv", {}, "into the run's tables"),
        ("out", {"format": "yolo"}, "into the run's tables"),
        ("mine", {"format": "yolo"}, "is not empty"),
        ("mine/labels.txt/a.csv", {}, "cannot write"),
    ],
)
def test_wrong_calls_change_nothing(tmp_path, dest, options, message):
    output = write_run(tmp_path / "out", {"/a.jpg": [DOG]}, NAMES)
    write_files(tmp_path, {"mine/labels.txt": "precious"})
    before = set(storage.walk(str(tmp_path)))
    with pytest.raises(UsageError, match=message):
        export(output, tmp_path / dest, **options)
    assert set(storage.walk(str(tmp_path))) == before


def test_an_interrupted_export_keeps_the_earlier_file(tmp_path):
    write_files(tmp_path, {"a.csv": "earlier"})
    with pytest.raises(KeyboardInterrupt), whole_file(f"{tmp_path}/a.csv") as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a.csv": "earlier"}
