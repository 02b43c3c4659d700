"""The order of a run, and the batches that each worker gets."""

import io
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from model import IGNORED
from pipeline.datasets import open_dataset
from pipeline.training.loading import Loader
from pipeline.training.order import SCALES, Order
from tests.support.results import coco_labels, write_files
from tests.support.training import SETTINGS

SMALL = replace(SETTINGS, min_size=100, max_size=200, batch_size=8)
BOX, CROWD = [8, 12, 24, 20], [40, 0, 10, 10]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Thirty landscapes and thirteen portraits, black but for a white box."""
    sizes = [(96, 64)] * 30 + [(64, 128)] * 13
    files = {}
    for number, (width, height) in enumerate(sizes):
        pixels = np.zeros((height, width), np.uint8)
        pixels[12:32, 8:32] = 255
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
        files[f"{number:02}.png"] = file.getvalue()
    labels = coco_labels({n: [(1, BOX), (1, CROWD, {"iscrowd": 1})] for n in files}, {1: "box"})
    for image, (width, height) in zip(labels["images"], sizes, strict=True):
        image.update(width=width, height=height)
    root = write_files(tmp_path_factory.mktemp("mixed"), files | {"labels.json": labels})
    source = open_dataset(f"{root}/labels.json")
    return source.read(source.splits[0])


def test_each_epoch_has_every_image_once_in_a_new_order(mixed):
    order = Order(mixed, SMALL)
    first, second = ([order.draw(s).images for s in range(e, e + 6)] for e in (0, 6))
    assert order.steps == 12
    assert sorted(np.concatenate(first)) == sorted(np.concatenate(second)) == list(range(43))
    assert np.concatenate(first).tolist() != np.concatenate(second).tolist()
    assert sum(len({image < 30 for image in batch}) > 1 for batch in first[:-1]) <= 1


def test_a_step_depends_only_on_the_seed_and_its_number(mixed):
    order = Order(mixed, replace(SMALL, epochs=9))
    draws = [order.draw(step) for step in range(order.steps)]
    np.testing.assert_equal(Order(mixed, SMALL).draw(9)[:3], draws[9][:3])
    assert Order(mixed, replace(SMALL, seed=1)).draw(9).seeds[0] != draws[9].seeds[0]
    assert len({draw.transform for draw in draws}) == len(SCALES)
    assert 0.4 < np.concatenate([draw.flips for draw in draws]).mean() < 0.6


@pytest.mark.parametrize("workers", [2, 5])
def test_workers_take_the_same_steps_and_together_the_whole_batch(mixed, workers):
    one_epoch = replace(SMALL, epochs=1)
    alone = Loader(mixed, None, one_epoch)
    loaders = [Loader(mixed, None, one_epoch, rank=r, workers=workers) for r in range(workers)]
    assert {loader.remaining(0) for loader in loaders} == {range(6)}

    def seen(work):
        rows = zip(work.images, work.shares, work.batch.pixels, work.targets.seeds, strict=True)
        return {i: (share, pixels, seed) for i, share, pixels, seed in rows if share}

    for step in range(6):
        parts = [seen(loader[step]) for loader in loaders]
        assert sum(map(len, parts)) == len(alone[step].images)
        torch.testing.assert_close({k: v for p in parts for k, v in p.items()}, seen(alone[step]))


def test_five_validation_images_on_two_workers_are_all_scored(scenes):
    train, val = map(open_dataset(scenes).read, ("train", "val"))
    loaders = [Loader(train, val, replace(SMALL, epochs=1), rank=r, workers=2) for r in (0, 1)]
    works = [loader[index] for loader in loaders for index in loader.remaining(0)]
    assert sorted(i for w in works if w.targets is None for i in w.images) == [0, 1, 2, 3, 4]


def test_boxes_follow_their_objects_through_flips_and_resizing(mixed):
    loader = Loader(mixed, None, SMALL)
    for work in map(loader.__getitem__, range(6)):
        assert work.targets.classes.tolist() == [[1, IGNORED]] * len(work.images)
        for pixels, boxes in zip(work.batch.pixels, work.targets.boxes, strict=True):
            rows, columns = (pixels[..., 0] > 0.1).nonzero().T.float()
            white = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
            torch.testing.assert_close(boxes[0], white, atol=0.75, rtol=0)
