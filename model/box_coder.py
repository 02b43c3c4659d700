"""Boxes as offsets from reference boxes. All boxes are [..., 4]: x1, y1, x2, y2."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

MAX_LOG_GROWTH = math.log(1000 / 16)


@dataclass(frozen=True, kw_only=True)
class BoxCoder:
    centre_weight: float
    size_weight: float

    def encode(self, boxes: Tensor, references: Tensor) -> Tensor:
        centres, sizes = _centres_and_sizes(boxes)
        origins, units = _centres_and_sizes(references)
        shifts = self.centre_weight * (centres - origins) / units
        return torch.cat([shifts, self.size_weight * (sizes / units).log()], -1)

    def decode(self, deltas: Tensor, references: Tensor) -> Tensor:
        centres, sizes = _centres_and_sizes(references)
        centres = deltas[..., :2] / self.centre_weight * sizes + centres
        growth = (deltas[..., 2:] / self.size_weight).clamp(max=MAX_LOG_GROWTH).exp()
        halves = 0.5 * growth * sizes
        return torch.cat([centres - halves, centres + halves], -1)


def clip(boxes: Tensor, image_sizes: Tensor) -> Tensor:
    """Clip [B, N, 4] boxes to images of [B, 2] heights and widths."""
    return boxes.clamp(min=0).minimum(image_sizes.flip(1).repeat(1, 2)[:, None])


def has_sides(boxes: Tensor, at_least: float) -> Tensor:
    return (boxes[..., 2:] - boxes[..., :2] >= at_least).all(-1)


def _centres_and_sizes(boxes: Tensor) -> tuple[Tensor, Tensor]:
    sizes = boxes[..., 2:] - boxes[..., :2]
    return boxes[..., :2] + 0.5 * sizes, sizes
