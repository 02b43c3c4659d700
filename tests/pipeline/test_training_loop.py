"""A worker's loop from the first step to the files in RUN."""

import shutil
from contextlib import suppress

import numpy as np
import pytest
import safetensors.torch
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from model import Detector, decode_image, load_checkpoint
from pipeline import RunError, storage, weights
from pipeline.datasets import open_dataset
from pipeline.training import loop
from pipeline.training.folder import LAST, History
from pipeline.training.loading import Loader
from tests.support.oracle import (
    as_arrays,
    assert_same_detections,
    torchvision_detections,
    torchvision_model,
)
from tests.support.results import coco_labels, picture, write_files
from tests.support.training import begin, carry_on


@pytest.fixture(scope="module")
def splits(scenes):
    return tuple(map(open_dataset(scenes).read, ("train", "val")))


@pytest.fixture(scope="module")
def finished(splits, tmp_path_factory):
    folder, settings = begin(tmp_path_factory.mktemp("run"), splits[0])
    return folder, carry_on(folder, settings, *splits)


def scalars(folder, tag):
    events = EventAccumulator(folder / "tensorboard").Reload().Scalars(tag)
    return [(event.step, event.value) for event in events]


def test_each_epoch_is_scored_told_and_logged(finished):
    folder, told = finished
    epochs = folder.history().epochs
    assert [epoch["ap50"] > 0.9 for epoch in epochs] == [True, True]
    assert told[1].startswith("epoch 2/2: loss") and f"AP {100 * epochs[1]['ap']:.1f}" in told[1]
    logged = scalars(folder, "validation/ap")
    np.testing.assert_allclose(logged, [(4, epochs[0]["ap"]), (8, epochs[1]["ap"])], rtol=1e-6)
    assert [step for step, _ in scalars(folder, "loss/total")] == list(range(1, 9))


def test_checkpoint_detects_the_same_in_torchvisions_model(finished, splits):
    folder, _ = finished
    theirs = torchvision_model("fasterrcnn_tiny", 5).eval()
    theirs.load_state_dict(safetensors.torch.load_file(folder / weights.BEST))
    image = decode_image(storage.read(splits[1].images[0]))
    ours = Detector(weights.load(folder.address), device="cpu", precision="fp32")(image)
    assert_same_detections(as_arrays(ours), torchvision_detections(theirs, image))


@pytest.mark.parametrize("dies_after", [2, 5, 6])  # in an epoch, in validation, between epochs
def test_resumed_run_equals_an_uninterrupted_one(
    finished, splits, tmp_path, monkeypatch, dies_after
):
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_SAVES", -1)
    folder, settings = begin(tmp_path, splits[0])
    with pytest.raises(InterruptedError):
        carry_on(folder, settings, *splits, dies_after=dies_after)
    assert folder.load(settings).learner["steps_done"] == {2: 2, 5: 3, 6: 4}[dies_after]
    carry_on(folder, settings, *splits)

    whole, _ = finished
    assert folder.history() == whole.history()
    assert scalars(folder, "loss/total") == scalars(whole, "loss/total")
    assert load_checkpoint(folder / LAST).describe() == load_checkpoint(whole / LAST).describe()


def test_best_checkpoint_outlasts_a_worse_epoch(splits, tmp_path, monkeypatch):
    scores = iter([0.6, 0.4])
    monkeypatch.setattr(
        loop, "coco_metrics", lambda *_: type("Scores", (), {"ap": next(scores), "ap50": 1})
    )
    folder, settings = begin(tmp_path, splits[0])
    with suppress(InterruptedError):
        carry_on(folder, settings, *splits, dies_after=6)
    first = (tmp_path / LAST).read_bytes()
    carry_on(folder, settings, *splits)
    assert (tmp_path / weights.BEST).read_bytes() == first != (tmp_path / LAST).read_bytes()


def test_without_validation_the_last_epoch_is_the_best():
    assert History([{"epoch": n, "ap": None} for n in (1, 2)]).best["epoch"] == 2


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_loss_falls_from_random_weights(splits, tmp_path, precision):
    sizes = {"min_size": 64, "max_size": 96, "batch_size": 5}
    folder, settings = begin(tmp_path, splits[0], init="random", learning_rate=2e-3, **sizes)
    carry_on(folder, settings, splits[0], precision=precision)
    first, second = folder.history().epochs
    assert second["loss"] < 0.9 * first["loss"]


def test_non_finite_loss_stops_the_run_and_names_the_image(splits, tmp_path, monkeypatch):
    def poisoned(loader, index):
        work = load(loader, index)
        work.batch.pixels[torch.tensor(work.images) == 4] = torch.inf
        return work

    train, load = splits[0], Loader.__getitem__
    monkeypatch.setattr(Loader, "__getitem__", poisoned)
    with pytest.raises(RunError, match="not finite") as raised:
        carry_on(*begin(tmp_path, train), train)
    assert [image for image in train.images if image in str(raised.value)] == [train.images[4]]
    assert not (tmp_path / LAST).exists()


def test_truncated_images_are_left_out_and_named_once(scenes, tmp_path):
    copy = shutil.copytree(scenes, tmp_path / "scenes")
    cut = [copy / "images/train/train-0002.jpg", copy / "images/val/val-0001.jpg"]
    for file in cut:
        file.write_bytes(file.read_bytes()[:3000])
    train, val = map(open_dataset(copy).read, ("train", "val"))
    folder, settings = begin(tmp_path / "run", train)
    told = carry_on(folder, settings, train, val)
    assert list(folder.history().unreadable) == list(map(str, cut))
    assert [sum(str(file) in line for line in told) for file in cut] == [1, 1]

    for file in copy.glob("images/train/*"):
        file.write_bytes(file.read_bytes()[:3000])
    with pytest.raises(RunError, match="most images do not decode"):
        carry_on(*begin(tmp_path / "another", train), train)


def test_own_category_ids_are_kept_and_empty_images_train_as_background(tmp_path):
    categories = {0: "ant", 7: "bee", 90: "cat"}
    boxes = {id_: (id_, [20 + id_, 20, 50, 50]) for id_ in categories}
    files = {f"images/{name}.jpg": picture() for name in "abcd"}
    files["annotations/train.json"] = coco_labels(
        {"a.jpg": list(boxes.values()), "b.jpg": [], "c.jpg": []}, categories
    )
    files["annotations/val.json"] = coco_labels({"d.jpg": [boxes[90]]}, {0: "ant", 90: "cat"})
    train, val = map(open_dataset(write_files(tmp_path / "data", files)).read, ("train", "val"))
    folder, settings = begin(tmp_path / "run", train, batch_size=1, epochs=1)
    carry_on(folder, settings, train, val)

    box_losses = [value for _, value in scalars(folder, "loss/box")]
    assert sorted(loss > 0 for loss in box_losses) == [False, False, True]
    assert all(0 < value < 100 for _, value in scalars(folder, "loss/classifier"))
    checkpoint = weights.load(folder.address)
    assert dict(zip(checkpoint.label_ids, checkpoint.labels, strict=True)) == categories
    found = Detector(checkpoint, device="cpu")(train.images[0])
    assert set() < set(torch.as_tensor(found.label_ids).tolist()) <= set(categories)
