"""Every preset against torchvision's model with the same weights."""

import pytest
import torch
from torchvision.models import detection

from model import PRESETS, Detector, Transform
from tests.support.oracle import (
    as_arrays,
    assert_same_detections,
    scene,
    small_twins,
    torchvision_detections,
    torchvision_model,
)

pytestmark = pytest.mark.filterwarnings("ignore:Changing trainable_backbone_layers")


@pytest.mark.parametrize("name", PRESETS)
def test_plain_and_tuned_models_match_torchvision(name):
    theirs, checkpoint = small_twins(name)
    image = scene(101, 173, seed=1)
    expected = torchvision_detections(theirs, image)

    with torch.no_grad():
        plain = checkpoint.build().detect(Transform(128, 192).batch([image]))
    assert_same_detections([part[0, : plain.counts[0]] for part in plain[:3]], expected)

    tuned = Detector(checkpoint, precision="fp32")(image)
    assert_same_detections(as_arrays(tuned), expected)


@pytest.mark.parametrize("name", [name for name in PRESETS if hasattr(detection, name)])
def test_settings_are_torchvisions(name):
    preset = PRESETS[name]
    with torch.device("meta"):
        theirs = torchvision_model(name, 91).eval()
    assert (preset.min_size,) == theirs.transform.min_size
    assert preset.max_size == theirs.transform.max_size
    assert preset.rpn_candidates == theirs.rpn.pre_nms_top_n()
    assert preset.rpn_proposals == theirs.rpn.post_nms_top_n()
    assert preset.max_detections == theirs.roi_heads.detections_per_img


@pytest.mark.parametrize("threshold", [0.0, 0.003, 0.3])
def test_many_classes_at_any_threshold(threshold):
    theirs, checkpoint = small_twins("fasterrcnn_resnet18_fpn", 91, proposals=3)
    theirs.roi_heads.box_predictor.cls_score.weight.data *= 3  # the checkpoint shares it
    theirs.roi_heads.score_thresh = threshold
    image = scene(120, 80)
    ours = Detector(checkpoint, precision="fp32", score_threshold=threshold)(image)
    assert_same_detections(as_arrays(ours), torchvision_detections(theirs, image), from_score=0)
