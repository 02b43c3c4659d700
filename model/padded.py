"""Lists of unequal length, held as one [B, N, ...] tensor and [B] counts."""

import torch
from torch import Tensor


def is_real(counts: Tensor, length: int) -> Tensor:
    """[B, length]: true for the entries that are not padding."""
    return torch.arange(length, device=counts.device) < counts[:, None]


def take(rows: Tensor, index: Tensor) -> Tensor:
    """From each image's [N, D] rows, those that its [K] `index` names: [B, K, D]."""
    return rows.gather(1, index[..., None].expand(-1, -1, rows.shape[-1]))
