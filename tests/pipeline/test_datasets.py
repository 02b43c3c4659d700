"""Each format's layouts and spellings. They all describe the same picture."""

import json

import numpy as np
import pytest

from pipeline import UsageError
from pipeline.datasets import open_dataset
from tests.support.results import coco_labels, picture, write_files

JPEG = picture()
BOX = [20, 10, 60, 50]  # of a dog, in a 200×100 picture
YOLO = "1 0.2 0.3 0.2 0.4\n"
NAMES = "names: [cat, dog]\n"


def coco(name="a.jpg", **extra):
    return coco_labels({name: [(7, [20, 10, 40, 40], extra)]}, {0: "cat", 7: "dog"})


def voc(filename="a.jpg", corners=(21, 11, 60, 50), size=(200, 100), extra=""):
    box = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>".format(*corners)
    return (
        f'<?xml version="1.0"?>\n<annotation><filename>{filename}</filename>\n'
        "<size><width>{}</width><height>{}</height></size>\n".format(*size)
        + f"<object><name> dog </name>{extra}<bndbox>{box}</bndbox></object></annotation>\n"
    )


def yolo(text=YOLO, config=NAMES + "val: images/val"):
    return {"data.yaml": config, "images/val/a.jpg": JPEG, "labels/val/a.txt": text}


VOC_TREE = {"Annotations/a.xml": voc(), "JPEGImages/a.jpg": JPEG, "ImageSets/Main/val.txt": "a\n"}
COCO_TREE = {"annotations/instances_val2017.json": coco(), "val2017/a.jpg": JPEG}
PART = "<part><name>paw</name><bndbox><xmin>1</xmin></bndbox></part>"
LAYOUTS = {
    "coco 2017": COCO_TREE | {"annotations/captions_val2017.json": {"images": []}},
    "coco roboflow": {"valid/_annotations.coco.json": coco(), "valid/a.jpg": JPEG},
    "coco cvat": {"annotations/instances_default.json": coco(), "images/default/a.jpg": JPEG},
    "coco fiftyone": {"val/labels.json": coco(), "val/data/a.jpg": JPEG, "info.json": {}},
    "coco stale paths": {"result.json": coco("C:\\old\\images\\a.jpg"), "images/a.jpg": JPEG},
    "coco loose types": {
        "val.json": coco(image_id="101", category_id=7.0, iscrowd=0.0),
        "a.jpg": JPEG,
    },
    "coco with NaN": {"val.json": coco(area=float("nan"), iscrowd=None), "a.jpg": JPEG},
    "voc": VOC_TREE | {"ImageSets/Main/dog_val.txt": "a 1\n"},
    "voc devkit": {f"VOCdevkit/VOC2007/{name}": data for name, data in VOC_TREE.items()},
    "voc listing files": VOC_TREE | {"ImageSets/Main/val.txt": "a.jpg\na\n"},
    "voc labelimg": {"a.xml": voc("old.jpg", size=(0, 0)), "a.JPG": JPEG, "x/old.jpg": b""},
    "voc other name": {"1.xml": voc("D:\\a.png", extra=PART), "a.png": picture(kind="PNG")},
    "voc in folders": {"valid/a.xml": voc(), "valid/a.jpg": JPEG, "train/a.jpg": b""},
    "yolo": yolo() | {"labels/val/._a.txt": b"\0\5", "images/val/._a.jpg": b"\0\5"},
    "yolo roboflow": {
        "data.yaml": "train: ../train/images\nval: ../valid/images\ntest:\nnc: 2\n" + NAMES,
        "valid/images/a.jpg": JPEG,
        "valid/labels/a.txt": YOLO,
    },
    "yolo stale root": yolo(config="path: /gone/set\nval: [images/val]\nnames: {1: dog, 0: no}"),
    "yolo stale paths": yolo(config=NAMES + "val: D:\\sets\\images\\val"),
    "yolo dots": yolo(config=NAMES + "path: .\nval: ./labels/../images/val/"),
    "yolo list": yolo(config=NAMES + "val: val.txt") | {"val.txt": "./images/val/a.jpg\n"},
    "yolo labelimg": {"classes.txt": "cat\ndog\n", "images/a.jpg": JPEG, "images/a.txt": YOLO},
    "yolo darknet": {"obj.names": "cat\ndog", "data/a.jpg": JPEG, "data/a.txt": YOLO},
    "yolo with scores": yolo("1 0.2 0.3 0.2 0.4 0.93"),
    "yolo polygon": yolo("1 0.1 0.1 0.3 0.2 0.2 0.5"),
    "yolo pose": yolo("1 .2 .3 .2 .4 .9 .9 2", NAMES + "val: images/val\nkpt_shape: [1, 3]"),
    "yolo commas": yolo("1,0.2, 0.3,0.2,0.4"),
    "yolo decimal commas": yolo("# dog\n1.0\t0,2\t0,3\t0,2\t4e-1"),
}


def assert_one_dog(address):
    source = open_dataset(address)
    dataset = source.read(source.default_split("val"))
    [sample] = dataset
    assert (sample.width, sample.height) == (200, 100)
    assert [dataset.labels[c - 1] for c in sample.classes] == ["dog"]
    np.testing.assert_allclose(sample.boxes, [BOX], atol=1e-4)
    assert not dataset.check.problems and "/." not in sample.image


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_as_tools_write_them(tmp_path, layout):
    assert_one_dog(write_files(tmp_path / "my [set] #1", LAYOUTS[layout]))


@pytest.mark.parametrize("layout", ["coco 2017", "voc", "yolo list"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(tmp_path, layout, encoding):
    def resaved(content):
        text = content if isinstance(content, str) else json.dumps(content, indent=1)
        return f"{text}\n\n".replace("\n", " \r\n").encode(encoding)

    files = {n: c if isinstance(c, bytes) else resaved(c) for n, c in LAYOUTS[layout].items()}
    assert_one_dog(write_files(tmp_path, files))


@pytest.mark.parametrize("layout", ["coco 2017", "voc", "yolo roboflow"])
def test_a_bucket_reads_like_a_folder(s3, layout):
    assert_one_dog(write_files(f"{s3.url}/set", LAYOUTS[layout]))


def test_an_empty_object_in_a_bucket_is_an_unusable_image(s3):
    root = write_files(s3.url, yolo() | {"images/val/b.jpg": b""})
    assert "b.jpg: images left out: 1 (the file is empty)" in str(
        open_dataset(root).read("val").check
    )


def test_a_label_file_can_be_named_directly(tmp_path):
    write_files(tmp_path, COCO_TREE | yolo())
    assert_one_dog(tmp_path / "annotations/instances_val2017.json")
    assert_one_dog(tmp_path / "data.yaml")


def test_splits_answer_to_their_usual_names(tmp_path):
    files = {f"annotations/instances_{split}.json": coco() for split in ("train2017", "valid")}
    source = open_dataset(write_files(tmp_path, files))
    assert [source.find_split(s) for s in ("train", "val", "test")] == ["train2017", "valid", None]
    with pytest.raises(UsageError, match="no split 'test'; choose one of: train2017, valid"):
        source.read("test")


@pytest.mark.parametrize(
    "files, message",
    [
        ({}, "does not exist"),
        ({"a.jpg": JPEG}, "is not a dataset"),
        ({"val.json": '{"images": [\n{"id": 1,}]}'}, r"val.json is not a COCO.*line 2"),
        ({"val.json": coco(bbox="wide")}, r"val.json.*annotations\[0\].bbox"),
        ({"val.json": coco() | {"images": coco()["images"] * 2}}, "id 101 to more than one image"),
        ({"val.json": coco()}, "no usable image.*a.jpg: the image is missing"),
        ({"a.xml": voc()[:-20]}, "a.xml is not a Pascal VOC label file.*line"),
        ({"a.xml": "<annotations><image/></annotations>"}, "not <annotation>"),
        (yolo("\n1 0.2 0.3 0.2"), "a.txt, line 2: expected `class x y width height`"),
        (yolo("dog 0.2 0.3 0.2 0.4"), "line 1: expected only numbers"),
        (yolo("1 40 30 40 40"), "not pixels"),
        (yolo(config=NAMES + "val: images/gone"), "images/gone, which does not exist"),
        (yolo(config="names: [é]\nval: images/val".encode("cp1252")), "save it as UTF-8"),
        (yolo() | {"other.yaml": NAMES + "val: x"}, "several datasets"),
        ({"classes.txt": "", "a.jpg": JPEG}, "classes.txt names no class"),
        ({"classes.txt": "dog", "a.jpg": JPEG}, "no image has a label file"),
    ],
)
def test_bad_datasets_name_the_cause(tmp_path, files, message):
    with pytest.raises(UsageError, match=message):
        source = open_dataset(write_files(tmp_path, files))
        source.read(source.default_split("val"))


@pytest.mark.parametrize(
    "name, split, images, boxes, totals",
    [
        ("bccd", "train", 205, 2804, {"boxes dropped": 1}),
        ("coco", "val", 50, 377, {}),
        ("yolo", "val", 8, 69, {}),
    ],
)
def test_real_datasets(shared, name, split, images, boxes, totals):
    dataset = open_dataset(shared / "data" / name).read(split)
    assert (len(dataset), sum(len(sample.boxes) for sample in dataset)) == (images, boxes)
    assert dataset.check.totals == totals
