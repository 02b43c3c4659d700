import io
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from model import Detector, ImageError, Transform
from tests.support.oracle import as_arrays, assert_same_detections, scene


@pytest.fixture(scope="module")
def detector(twins):
    return Detector(twins[1], precision="fp32")


def test_takes_a_path_bytes_a_pil_image_or_an_array(detector, tmp_path):
    array, path = scene(60, 90), tmp_path / "a.png"
    Image.fromarray(array).save(path)
    expected = detector(array)
    assert expected.labels == [f"c{label_id}" for label_id in expected.label_ids]
    mirrored_view = array[..., ::-1].copy()[..., ::-1]
    for image in (path, str(path), path.read_bytes(), Image.fromarray(array), mirrored_view):
        assert_same_detections(as_arrays(detector(image)), as_arrays(expected), share=1)


@pytest.mark.parametrize("array", [np.zeros((9, 9, 3)), np.zeros((3, 9, 9), np.uint8)])
def test_refuses_arrays_that_it_would_have_to_guess_at(detector, array):
    with pytest.raises(ImageError, match=r"uint8 \[height, width, 3\]"):
        detector(array)


def test_a_notebook_shows_the_boxes_drawn(detector):
    found = detector(scene(60, 90))
    assert not np.array_equal(found.draw(min_score=0), found.draw(min_score=1))
    assert Image.open(io.BytesIO(found._repr_png_())).size == found.draw().size


@pytest.mark.parametrize(("height", "width"), [(1, 1), (10, 20000), (20000, 10)])
def test_extreme_shapes_give_boxes_inside_the_image(detector, height, width):
    boxes = detector(np.full((height, width, 3), 99, np.uint8)).boxes
    assert ((boxes >= 0) & (boxes <= np.array([width, height] * 2) * 1.000001)).all()


def test_batch_mates_change_nothing(twins):
    model, transform = twins[1].build(), Transform(128, 192)
    image, mate = scene(100, 140), scene(200, 290, seed=1)
    assert transform.canvas(100, 140) == transform.canvas(200, 290)
    with torch.no_grad():
        alone, beside = (model.detect(transform.batch(b)) for b in ([image], [mate, image]))
    unpadded = ([part[-1, : found.counts[-1]] for part in found[:3]] for found in (alone, beside))
    assert_same_detections(*unpadded, share=1)


def scaled(checkpoint, factors):
    changed = {key: checkpoint.weights[key] * factor for key, factor in factors.items()}
    preset = replace(checkpoint.preset, min_size=32, max_size=32)
    return replace(checkpoint, preset=preset, weights=checkpoint.weights | changed)


@pytest.mark.parametrize(
    "factors",
    [
        {
            "rpn.head.conv.0.0.weight": 1e6,
            "rpn.head.cls_logits.weight": 1e-6,
            "rpn.head.bbox_pred.weight": 1e-6,
        },
        {"roi_heads.box_head.fc6.weight": 1e6, "roi_heads.box_head.fc7.weight": 1e-6},
    ],
)
def test_fp16_overflow_is_redone_in_fp32(twins, factors):
    checkpoint, image = scaled(twins[1], factors), scene(40, 40)
    half, full = (Detector(checkpoint, device="cpu", precision=p)(image) for p in ("fp16", "fp32"))
    assert len(full) > 0
    np.testing.assert_allclose(half.scores, full.scores, atol=1e-3)


def test_overflow_in_fp32_is_an_error(twins):
    factors = {"roi_heads.box_head.fc6.weight": 1e30, "roi_heads.box_head.fc7.weight": 1e30}
    with pytest.raises(OverflowError, match="not finite"):
        Detector(scaled(twins[1], factors), precision="fp32")(scene(40, 40))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "fp8"}, "unknown precision"),
        ({"device": "tpu"}, "unknown device"),
        ({"device": "cuda:64"}, "no such GPU"),
        ({"score_threshold": 50}, "from 0 to 1"),
        ({"min_size": 64}, "has its own"),
    ],
)
def test_wrong_options(twins, options, message):
    with pytest.raises(ValueError, match=message):
        Detector(twins[1], **options)
