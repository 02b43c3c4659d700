"""A balanced random choice of the candidates that a loss is taken over."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from model.matcher import BACKGROUND, IGNORED


class Samples(NamedTuple):
    positions: Tensor  # [B, S] among the candidates
    classes: Tensor  # [B, S], IGNORED for padding when there are too few candidates


@dataclass(frozen=True, kw_only=True)
class Sampler:
    """Takes `count` candidates of each image: objects up to `object_share`, then background."""

    count: int
    object_share: float

    def __call__(self, classes: Tensor, seeds: Tensor) -> Samples:
        count = min(self.count, classes.shape[1])
        keys = _random_keys(seeds, classes.shape[1])
        most_objects = min(count, int(self.count * self.object_share))
        object_keys, objects = keys.where(classes > BACKGROUND, -1).topk(most_objects)
        priorities = keys.where(classes == BACKGROUND, -1)
        first = torch.where(object_keys >= 0, object_keys + _KEYS, priorities.gather(1, objects))
        priorities, index = priorities.scatter(1, objects, first).topk(count)
        return Samples(index, classes.gather(1, index).where(priorities >= 0, IGNORED))


_KEYS = 1 << 48


def _random_keys(seeds: Tensor, length: int) -> Tensor:
    """[B, length] hashes of seed and position, after SplitMix64.

    Unlike a generator's stream, they are the same on any device and beside any batch-mates.
    """
    keys = seeds[:, None] + torch.arange(length, device=seeds.device) * -0x61C8864680B583EB
    for multiplier in (-0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15):  # products wrap around
        keys = (keys ^ (keys >> 30)) * multiplier
    return (keys >> 16) & (_KEYS - 1)
