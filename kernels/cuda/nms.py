"""Launches nms.cu."""

import numpy as np
import torch
from torch import Tensor

from kernels.cuda.runtime import Kernel, dense, launch

_THREADS = 1024  # kThreads
_PARTS = 16  # blocks per image: every RPN level gets its own, and 16 images fill an H100


def grouped_nms(
    boxes: Tensor, scores: Tensor, groups: Tensor, iou_threshold: float, max_kept: int
) -> tuple[Tensor, Tensor]:
    batch, n = scores.shape
    wanted = min(max_kept, n)
    present = scores > -torch.inf
    candidates = present.sum(1, dtype=torch.int32)
    # Masked because NaN would sort first.
    order = dense(scores.where(present, -torch.inf).argsort(dim=1, descending=True, stable=True))
    survives = present.new_zeros(batch, n)
    launch(
        Kernel("nms.cu", "mark_survivors", boxes.dtype),
        batch * _PARTS,
        _THREADS,
        dense(boxes),
        dense(groups),
        order,
        candidates,
        boxes.new_empty(batch, _PARTS, wanted, 4),
        groups.new_empty(batch, _PARTS, wanted),
        survives,
        *map(np.int32, (n, _PARTS, wanted)),
        (np.float64 if boxes.dtype == torch.float64 else np.float32)(iou_threshold),
    )
    indices, counts = groups.new_empty(batch, max_kept), groups.new_empty(batch)
    launch(
        Kernel("nms.cu", "list_survivors", boxes.dtype),
        batch,
        _THREADS,
        survives,
        order,
        candidates,
        indices,
        counts,
        *map(np.int32, (n, max_kept)),
    )
    return indices, counts
