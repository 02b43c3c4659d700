"""torchvision's Faster R-CNN, as the oracle for ours."""

from dataclasses import replace

import numpy as np
import torch
import torchvision
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

from model import PRESETS, Checkpoint


def torchvision_model(name, num_classes):
    """The named architecture with random weights, built the way torchvision's users build it."""
    if name == "fasterrcnn_resnet18_fpn":
        backbone = resnet_fpn_backbone(
            backbone_name="resnet18", weights=None, norm_layer=nn.BatchNorm2d, trainable_layers=5
        )
        return detection.FasterRCNN(backbone, num_classes)
    if name == "fasterrcnn_mobilenet_v2":
        backbone = torchvision.models.mobilenet_v2(weights=None).features
        backbone.out_channels = 1280
        anchors = AnchorGenerator(((32, 64, 128, 256, 512),), ((0.5, 1.0, 2.0),))
        pooler = torchvision.ops.MultiScaleRoIAlign(["0"], 7, 2)
        return detection.FasterRCNN(
            backbone, num_classes, rpn_anchor_generator=anchors, box_roi_pool=pooler
        )
    if name == "fasterrcnn_tiny":
        layers = [(3, 16, 2), (16, 32, 2), (32, 64, 2), (64, 64, 1), (64, 64, 1), (64, 64, 1)]
        block = torchvision.ops.Conv2dNormActivation
        backbone = nn.Sequential(*(block(i, o, stride=stride) for i, o, stride in layers))
        backbone.out_channels = 64
        return detection.FasterRCNN(
            backbone,
            min_size=192,
            max_size=320,
            rpn_anchor_generator=AnchorGenerator(((32, 56),), ((0.5, 1.0, 2.0),)),
            rpn_pre_nms_top_n_test=300,
            rpn_post_nms_top_n_test=50,
            box_roi_pool=torchvision.ops.MultiScaleRoIAlign(["0"], 7, 2),
            box_head=detection.faster_rcnn.TwoMLPHead(64 * 7 * 7, 128),
            box_predictor=detection.faster_rcnn.FastRCNNPredictor(128, num_classes),
        )
    return getattr(detection, name)(weights=None, weights_backbone=None, num_classes=num_classes)


def small_twins(name, num_classes=4, *, min_size=128, max_size=192, proposals=40):
    """torchvision's model and our checkpoint with the same lively weights, cut to be quick."""
    torch.manual_seed(0)
    theirs = torchvision_model(name, num_classes)
    theirs.transform.min_size, theirs.transform.max_size = (min_size,), max_size
    theirs.rpn._post_nms_top_n["testing"] = proposals
    _enliven(theirs)
    preset = replace(PRESETS[name], min_size=min_size, max_size=max_size, rpn_proposals=proposals)
    ids = tuple(range(1, num_classes))
    return theirs, Checkpoint(preset, theirs.state_dict(), tuple(f"c{i}" for i in ids), ids)


@torch.no_grad()
def _enliven(model):
    """Scale layers so that activations, scores and boxes vary like a trained model's."""

    def match_statistics(norm, inputs):
        norm.weight.uniform_(0.4, 0.8)
        norm.bias.normal_(0.2, 0.1)
        norm.running_mean.copy_(inputs[0].mean((0, 2, 3)))
        norm.running_var.copy_(inputs[0].var((0, 2, 3)) + inputs[0].var() / 2)

    def spread(target):
        def rescale(layer, inputs, output):
            if layer not in rescaled:  # the RPN head is called once for each level
                rescaled.add(layer)
                layer.weight *= target / output.std()
                layer.bias.normal_(std=target / 10)
            return layer.forward(*inputs)

        return rescale

    rescaled = set()
    norms = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
    hooks = [norm.register_forward_pre_hook(match_statistics) for norm in norms]
    for head, deltas in ((model.rpn.head, 0.2), (model.roi_heads.box_predictor, 1.0)):
        *_, scores, boxes = head.children()
        hooks += [scores.register_forward_hook(spread(1.5))]
        hooks += [boxes.register_forward_hook(spread(deltas))]
    torchvision_detections(model.eval(), scene(90, 120))
    for hook in hooks:
        hook.remove()


def scene(height, width, seed=0):
    """A uint8 picture of noisy coloured rectangles."""
    rng = np.random.default_rng(seed)
    image = rng.integers(0, 60, (height, width, 3), dtype=np.uint8)
    for _ in range(12):
        (top, bottom), (left, right) = (np.sort(rng.integers(0, n, 2)) for n in (height, width))
        image[top:bottom, left:right] += rng.integers(0, 190, 3, dtype=np.uint8)
    return image


@torch.no_grad()
def torchvision_detections(model, image):
    """Boxes, scores and classes of one uint8 image, as arrays."""
    (found,) = model([torch.from_numpy(image).permute(2, 0, 1) / 255])
    return tuple(found[key].numpy() for key in ("boxes", "scores", "labels"))


def has_twin(these, those, *, pixels=0.1, score=0.001, from_score=0.1):
    """For each of `these` that scores `from_score` or more: is one of `those` as near as asked?"""
    boxes, scores, classes = (
        np.asarray(part)[np.asarray(these[1]) >= from_score] for part in these
    )
    other_boxes, other_scores, other_classes = map(np.asarray, those)
    return (
        (np.abs(boxes[:, None] - other_boxes).max(-1) <= pixels)
        & (np.abs(scores[:, None] - other_scores) <= score)
        & (classes[:, None] == other_classes)
    ).any(1)


def assert_same_detections(these, those, *, share=0.99, **tolerances):
    for a, b in ((these, those), (those, these)):
        twins = has_twin(a, b, **tolerances)
        assert len(twins) > 0
        assert twins.mean() >= share


def as_arrays(found):
    """A `model.Detections` in the form that the comparisons take."""
    return found.boxes, found.scores, found.label_ids
