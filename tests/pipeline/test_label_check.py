import pytest
from PIL import Image

from pipeline.datasets import open_dataset
from pipeline.scenes import write_scenes
from tests.pipeline.test_datasets import JPEG, VOC_TREE, voc, yolo
from tests.support.results import coco_labels, picture, write_files

CATEGORIES = {90: "zebra", 0: "cat", 7: "dog"}


def read(root, files):
    source = open_dataset(write_files(root, files))
    return source.read(source.default_split("val"))


def read_coco(root, rows, image=JPEG, categories=CATEGORIES):
    labels = coco_labels({"a.jpg": rows, "b.jpg": []}, categories)
    return read(root, {"val.json": labels, "a.jpg": image, "b.jpg": JPEG})


def test_classes_keep_their_own_ids_and_empty_images_are_background(tmp_path):
    dataset = read_coco(tmp_path, [(90, [1, 1, 9, 9]), (0, [5, 5, 9, 9])])
    assert (dataset.labels, dataset.label_ids) == (("cat", "dog", "zebra"), (0, 7, 90))
    assert dataset[0].classes.tolist() == [3, 1]
    assert dataset[1].boxes.shape == (0, 4)
    assert (dataset.check.counts, dataset.check.background) == ({"cat": 1, "dog": 0, "zebra": 1}, 1)


def test_a_parent_category_of_the_same_name_is_no_second_class(tmp_path):
    dataset = read_coco(tmp_path, [(1, [1, 1, 9, 9])], categories={0: "cell", 1: "cell"})
    assert (dataset.labels, dataset.label_ids) == (("cell",), (1,))


@pytest.mark.parametrize(
    "row, cause",
    [
        ((7, [10, 10, 0, 40]), "no area"),
        ((7, [10, 10, -5, 40]), "no area"),
        ((7, [300, 10, 20, 40]), "no area inside the image"),
        ((7, [10, 10, float("inf"), 40]), "finite"),
        ((7, [1, 1, 1, 1], {"bbox": []}), "finite"),
        ((8, [10, 10, 20, 40]), "class is not listed"),
        ((7, [10, 10, 20, 40], {"image_id": 5}), "image_id is not listed"),
    ],
)
def test_unusable_boxes_are_dropped_and_reported(tmp_path, row, cause):
    dataset = read_coco(tmp_path, [row, (0, [1, 1, 9, 9])])
    assert dataset[0].boxes.tolist() == [[1, 1, 10, 10]]
    [problem] = dataset.check.problems
    assert problem.kind == "boxes dropped" and cause in problem.cause
    assert problem.file in str(dataset.check)


def test_a_voc_box_with_equal_corners_is_dropped(tmp_path):
    dataset = read(tmp_path, VOC_TREE | {"Annotations/a.xml": voc(corners=(10, 10, 10, 50))})
    assert not len(dataset[0].boxes)
    assert "Annotations/a.xml: boxes dropped: 1" in str(dataset.check)


def test_a_yolo_height_just_over_one_is_clipped_and_counted(tmp_path):
    dataset = read(tmp_path, yolo("1 0.5 0.5 0.5 1.0004\n1 0.166666 0.5 0.333334 1"))
    assert dataset[0].boxes[0].tolist() == [50, 0, 150, 100]
    assert "labels/val/a.txt: boxes clipped: 1 " in str(dataset.check)


def test_crowd_and_difficult_boxes_are_set_apart(tmp_path):
    crowd = read_coco(tmp_path / "coco", [(7, [20, 10, 40, 40], {"iscrowd": 1})])
    difficult = read(
        tmp_path / "voc", {"a.xml": voc(extra="<difficult>1</difficult>"), "a.jpg": JPEG}
    )
    for dataset in crowd, difficult:
        assert not len(dataset[0].boxes)
        assert dataset[0].ignored.tolist() == [[20, 10, 60, 50]]


def test_missing_files_are_named(tmp_path):
    extra = {"labels/val/lost.txt": "0 .5 .5 .1 .1", "images/val/plain.jpg": JPEG}
    dataset = read(tmp_path / "yolo", yolo() | extra | {"images/val/page.jpg": "<html>"})
    assert [len(sample.boxes) for sample in dataset] == [1, 0]
    assert "lost.jpg: images left out: 1 (the image is missing)" in str(dataset.check)
    assert "page.jpg: images left out: 1 (not an image" in str(dataset.check)

    dataset = read(tmp_path / "voc", VOC_TREE | {"ImageSets/Main/val.txt": "a\nb"})
    assert "Annotations/b.xml: images left out" in str(dataset.check)

    dataset = read(tmp_path / "flat", {"a.xml": voc(), "a.jpg": JPEG, "b.jpg": JPEG})
    assert "b.jpg: images not used: 1 (no label file)" in str(dataset.check)


def test_boxes_follow_a_resized_image(tmp_path):
    dataset = read_coco(tmp_path, [(7, [20, 10, 40, 40])], picture((100, 50)))
    assert dataset[0].boxes.tolist() == [[10, 5, 30, 25]]
    assert dataset.check.totals == {"images rescaled": 1}


def test_labels_made_before_an_exif_turn_are_not_trained_on(tmp_path):
    exif = Image.Exif()
    exif.update({274: 6, 270: "a header longer than the first read" * 1000})
    dataset = read_coco(tmp_path, [(7, [20, 10, 40, 40])], picture(exif=exif))
    assert dataset.images == [f"{tmp_path}/b.jpg"] and not len(dataset[0].boxes)
    assert "labelled at 200×100, but it is 100×200 upright" in str(dataset.check)


def test_sample_scenes_are_a_clean_dataset_that_the_seed_decides(tmp_path):
    for folder, seed in ("a", 0), ("b", 0), ("c", 1):
        write_scenes(str(tmp_path / folder), {"train": 4, "val": 1}, seed)
    dataset = open_dataset(tmp_path / "a").read("train")
    assert len(dataset) == 4 and all(dataset.check.counts.values()) and not dataset.check.problems
    a, b, c = ((tmp_path / f / "images/val/val-0001.jpg").read_bytes() for f in "abc")
    assert a == b != c != (tmp_path / "c/images/train/train-0001.jpg").read_bytes()
