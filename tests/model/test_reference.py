"""A trained model on real photos, against torchvision. Needs ../shared."""

import runpy
from unittest.mock import patch

import numpy as np
import pytest
import torch

from model import Detector
from tests.support.oracle import as_arrays, has_twin, torchvision_detections, torchvision_model


@pytest.fixture(scope="module")
def reference(shared, tmp_path_factory):
    path = tmp_path_factory.mktemp("reference") / "reference.pth"
    with patch("sys.argv", ["expand.py", str(path)]):
        runpy.run_path(str(shared / "weights/expand.py"))
    return path


def test_fp32_has_torchvisions_boxes(shared, reference):
    theirs = torchvision_model("fasterrcnn_resnet50_fpn", 4).eval()
    theirs.load_state_dict(torch.load(reference))
    detector, twins = Detector(reference, precision="fp32"), []
    for folder in ("bccd/JPEGImages", "coco/val2017"):
        found = detector(min((shared / "data" / folder).iterdir()))
        ours, expected = as_arrays(found), torchvision_detections(theirs, found.image)
        twins += [*has_twin(ours, expected), *has_twin(expected, ours)]
    assert len(twins) > 50
    assert np.mean(twins) >= 0.99


@pytest.mark.parametrize("precision", ["auto", "int8"])
def test_lower_precision_keeps_confident_boxes(shared, reference, precision):
    photo = min((shared / "data/bccd/JPEGImages").iterdir())
    full, lower = (
        as_arrays(Detector(reference, device="cpu", precision=p, min_size=480)(photo))
        for p in ("fp32", precision)
    )
    assert has_twin(full, lower, pixels=8, score=0.1, from_score=0.7).mean() >= 0.85
