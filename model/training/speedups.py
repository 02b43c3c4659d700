"""Steps that prepare a model for training. They keep its parameters and its state-dict keys."""

from itertools import pairwise, takewhile

import torch
from torch import Tensor, nn

from model.backbone import PyramidBackbone
from model.faster_rcnn import FasterRCNN

# Edges and textures carry over to any task. These are the layers that torchvision freezes.
_FIRST_TRAINED = ("layer2", "7")  # of a ResNet, of a MobileNet


def body_of(model: FasterRCNN) -> nn.Module:
    """The part of the backbone that a classifier's weights fill."""
    return model.backbone.body if isinstance(model.backbone, PyramidBackbone) else model.backbone


def apply_frozen_stem(body: nn.Module) -> None:
    """Stop training the early stages, if there are later ones."""
    stages = dict(body.named_children())
    early = list(takewhile(lambda name: name not in _FIRST_TRAINED, stages))
    for name in early if len(early) < len(stages) else ():
        stages[name].requires_grad_(False)


def apply_frozen_batch_norm(body: nn.Module) -> None:
    """Fix each BatchNorm, and have its convolution apply it by scaling the filters.

    Filters are far smaller than maps, so this saves a pass over every map in both directions.
    Apply it last: it takes the statistics and the device as they are now.
    """
    for parent in body.modules():
        for conv, norm in pairwise(parent.children()):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                _fold(conv, norm.requires_grad_(False))


def _fold(conv: nn.Conv2d, norm: nn.BatchNorm2d) -> None:
    assert norm.running_mean is not None and norm.running_var is not None and conv.bias is None
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    shift = norm.bias - norm.running_mean * scale
    scale = scale.view(-1, 1, 1, 1)

    def convolve(x: Tensor) -> Tensor:
        return conv._conv_forward(x, conv.weight * scale, shift)

    conv.forward = convolve  # type: ignore[assignment, method-assign]
    norm.forward = lambda x: x  # type: ignore[assignment, method-assign]


def apply_fp32_predictor(model: FasterRCNN, device: torch.device) -> None:
    """Keep scores and box offsets out of autocast, as they are in detection."""
    predictor = model.roi_heads.box_predictor
    outside_autocast = torch.autocast(device.type, enabled=False)
    predictor.forward = outside_autocast(predictor.forward)  # type: ignore[method-assign]
