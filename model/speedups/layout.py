"""Number type and memory layout."""

import torch
from torch import Tensor, nn

from model.faster_rcnn import FasterRCNN
from model.roi_heads import POOLED_SIZE


class FlattenChannelsLast(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).flatten(1)


def apply_channels_last(model: FasterRCNN) -> None:
    """Also reorder the first linear layer's inputs, so that pooled features reach it uncopied."""
    model.to(memory_format=torch.channels_last)
    head = model.roi_heads.box_head
    index = next(i for i, layer in enumerate(head) if isinstance(layer, nn.Flatten))
    head[index] = FlattenChannelsLast()
    linear = head[index + 1]
    assert isinstance(linear, nn.Linear)
    linear.weight.data = linear.weight.unflatten(1, (-1, POOLED_SIZE**2)).mT.flatten(1)


def apply_dtype(model: FasterRCNN, dtype: torch.dtype) -> None:
    """Cast the heavy layers. Anchors and the box predictor stay in fp32."""
    for part in (model.backbone, model.rpn.head, model.roi_heads.box_head):
        part.to(dtype)
