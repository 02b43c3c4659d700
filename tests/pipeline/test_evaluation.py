import json

import numpy as np
import pytest

from pipeline import UsageError, evaluate
from pipeline.evaluation.paths import ABSENT, AMBIGUOUS, match_paths
from tests.pipeline.test_datasets import voc, yolo
from tests.support.results import by_pycocotools, coco_labels, noisy_run, write_files, write_run

DOG = ("dog", (20, 10, 60, 50), 0.9)
LABELS = coco_labels({name: [(7, [20, 10, 40, 40])] for name in ("a.jpg", "b.jpg")}, {7: "dog"})


def random_labels(seed):
    """With crowds, mask areas, empty boxes, boxes past the edge, and images out of id order."""
    rng = np.random.default_rng(seed)

    def row():
        box = rng.integers(0, [500, 400, 200, 200]).tolist()
        box[2] *= rng.random() > 0.05
        extra = {"iscrowd": int(rng.random() < 0.1), "area": box[2] * box[3] * rng.random()}
        return int(rng.choice([0, 7, 90])), box, extra

    objects = {f"{i}.jpg": [row() for _ in range(rng.integers(14))] for i in range(25)}
    labels = coco_labels(objects, {90: "zebra", 0: "cat", 7: "dog", 8: "unseen"}, (640, 480))
    rng.shuffle(labels["images"])
    return labels


def assert_equals_pycocotools(folder, labels_file, images, seed=0):
    output, results = noisy_run(folder, json.loads(labels_file.read_text()), images, seed)
    ours, theirs = evaluate(output, labels_file), by_pycocotools(labels_file, results)
    assert 0.05 < ours.ap < ours.ap50 < 1
    np.testing.assert_allclose(list(ours.stats.values()), theirs.stats, rtol=0, atol=1e-12)
    per_class = theirs.eval["precision"][..., 0, -1].mean((0, 1))
    assert [c.ap for c in ours.classes] == pytest.approx(per_class[per_class >= 0], abs=1e-12)
    for ours_class, id in zip(
        ours.classes, np.array(theirs.params.catIds)[per_class >= 0], strict=True
    ):
        assert ours_class.f1 == pytest.approx(best_f1(theirs, id))


def best_f1(evaluation, category):
    """By trying every threshold on pycocotools' own matches at IoU 0.5."""
    images = [e for e in evaluation.evalImgs if e and e["category_id"] == category]
    images = [e for e in images if e["aRng"] == evaluation.params.areaRng[0]]
    objects = sum(not ignored for e in images for ignored in e["gtIgnore"])
    rows = [
        r
        for e in images
        for r in zip(e["dtScores"], e["dtMatches"][0], e["dtIgnore"][0], strict=True)
    ]
    cuts = [[m > 0 for s, m, ignored in rows if s >= least and not ignored] for least, _, _ in rows]
    return max((2 * sum(kept) / (len(kept) + objects) for kept in cuts), default=0)


@pytest.mark.parametrize("seed", range(5))
def test_the_twelve_numbers_and_each_class_equal_pycocotools(tmp_path, seed):
    write_files(tmp_path, {"val.json": random_labels(seed)})
    assert_equals_pycocotools(tmp_path / "out", tmp_path / "val.json", tmp_path, seed)


def test_real_coco_labels_score_as_in_pycocotools(tmp_path, shared):
    labels = shared / "data/coco/annotations/instances_val2017.json"
    assert_equals_pycocotools(tmp_path, labels, shared / "data/coco/val2017")


def score(root, found, files=None, labels=("dog",), **model):
    dataset = write_files(root / "set", files or {"val.json": LABELS})
    found = {name if "/" in name else f"{dataset}/{name}": rows for name, rows in found.items()}
    return evaluate(write_run(root / "out", found, labels, **model), dataset)


def test_no_detections_score_zero(tmp_path):
    result = score(tmp_path, {"a.jpg": [], "b.jpg": []})
    assert (result.ap, result.ap50, result.classes[0].threshold) == (0, 0, None)
    assert "AP 0.000" in str(result)


def test_the_best_threshold_does_not_part_equal_scores(tmp_path):
    wrong = [("dog", (100 + i, 10, 140, 50), 0.5) for i in range(3)]
    found = {"a.jpg": [(*DOG[:2], 0.75)], "b.jpg": [(*DOG[:2], 0.5), *wrong]}
    [dog] = score(tmp_path, found).classes
    assert (dog.threshold, dog.precision, dog.recall) == (0.75, 1, 0.5)
    assert dog.f1 == pytest.approx(2 / 3)


def test_a_failed_image_is_missed_and_an_absent_one_is_named(tmp_path):
    failed = score(tmp_path / "1", {"a.jpg": [DOG], "b.jpg": "the file is empty"})
    assert (failed.images, failed.stats["ar100"]) == (2, 0.5)
    assert "count as missed: 1" in str(failed) and failed.failed_images[0].endswith("b.jpg")

    partial = score(tmp_path / "2", {"a.jpg": [DOG], "c.jpg": [DOG]}, score_threshold=0.5)
    assert (partial.images, partial.unlabelled_images, partial.ap) == (1, 1, pytest.approx(1))
    assert partial.unmatched_images == {f"{tmp_path}/2/set/val/b.jpg": ABSENT}
    assert "only 1 of the 2 images" in str(partial)
    assert "b.jpg" in str(partial) and "scores over 0.5" in str(partial)


def test_classes_match_by_name(tmp_path):
    objects = {"a.jpg": [(1, [20, 10, 40, 40]), (2, [90, 10, 40, 40])]}
    files = {"val.json": coco_labels(objects, {1: "hot dog", 2: "cat"})}
    found = {"a.jpg": [("Hot_Dog", *DOG[1:]), ("bird", (90, 10, 130, 50), 0.9)]}
    result = score(tmp_path, found, files, labels=("bird", "Hot_Dog"))
    assert {c.label: round(c.ap, 6) for c in result.classes} == {"hot dog": 1, "cat": 0}
    assert (result.classes_not_in_model, result.classes_not_in_dataset) == (["cat"], ["bird"])


def test_a_difficult_object_is_neither_owed_nor_an_excuse(tmp_path):
    files = {"a.xml": voc(), "b.xml": voc(extra="<difficult>1</difficult>")}
    for number, (found, ap) in enumerate(
        [([], 1), ([(*DOG[:2], 0.99)], 1), ([("dog", (25, 15, 30, 20), 0.99)], 0.5)]
    ):
        result = score(tmp_path / str(number), {"a.jpg": [DOG], "b.jpg": found}, files)
        assert result.ap == pytest.approx(ap)


def test_yolo_labels_take_their_size_from_a_run_over_shards(tmp_path):
    result = score(tmp_path, {"s3://b/0.tar#val/a.jpg": [DOG]}, yolo())
    assert result.ap == pytest.approx(1) and "paths' ends" in str(result)


def test_a_file_name_that_is_not_utf8_still_matches(tmp_path):
    result = score(tmp_path, {"caf\\xe9.jpg": [DOG]}, {"caf\udce9.xml": voc()})
    assert result.ap == pytest.approx(1)


def test_a_run_over_other_images_is_refused(tmp_path):
    with pytest.raises(UsageError, match=r"no image .* matches.*a\.jpg: not in the run"):
        score(tmp_path, {"other.jpg": [DOG]})


@pytest.mark.parametrize(
    "labelled, detected, expected",
    [
        ("/d/a/1 /d/b/1", "/d/b/1 /d/c/1", [ABSENT, 0]),
        ("/d/a/1 /d/b/1", "s3://x/b/1 s3://x/a/1", [1, 0]),
        ("/d/a/1 /d/b/2", "s3://x/a/1 s3://x/c/2", [0, ABSENT]),
        ("/d/a/1 /d/b/2", "/s.tar#1 /s.tar#2", [0, 1]),
        ("/d/a/1 /d/a/2", "/x/1 /y/1 /y/2", [AMBIGUOUS, 2]),
        ("/d/a/1 /d/b/1", "/x/1", [AMBIGUOUS, AMBIGUOUS]),
        ("/d/val/images/1", "/d/train/images/1", [ABSENT]),
        ("/d/val/1", "/x/train/1 /x/val/1", [1]),
    ],
)
def test_paths_match_only_without_doubt(labelled, detected, expected):
    splits = {"train": "train", "val": "val"}
    found, causes, _ = match_paths(labelled.split(), detected.split(), splits.get)
    assert found | causes == dict(enumerate(expected))
