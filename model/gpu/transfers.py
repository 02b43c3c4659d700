"""Copies between the host and the card that overlap its work.

Torch's allocator recycles a pinned buffer only after the copies that use it have ended.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from model.roi_heads import BatchDetections
from model.transform import ImageBatch


class Download(NamedTuple):
    buffers: BatchDetections
    arrived: torch.cuda.Event

    def wait(self) -> BatchDetections:
        self.arrived.synchronize()
        return self.buffers


def upload(batch: ImageBatch, dtype: torch.dtype, via: torch.cuda.Stream) -> ImageBatch:
    """`batch` on the card, ready for the current stream, which goes on working meanwhile."""
    dtypes = (dtype, *(part.dtype for part in batch[1:]))
    staged = [_pinned(part, kind).copy_(part) for part, kind in zip(batch, dtypes, strict=True)]
    with torch.cuda.stream(via):
        parts = [part.to(via.device, non_blocking=True) for part in staged]
    consumer = torch.cuda.current_stream()
    consumer.wait_stream(via)
    for part in parts:
        part.record_stream(consumer)  # or the next upload could reuse memory still being read
    return ImageBatch(*parts)


def download(found: BatchDetections) -> Download:
    """Queue the copy to the host on the current stream."""
    buffers = (_pinned(part, part.dtype).copy_(part, non_blocking=True) for part in found)
    pending = Download(BatchDetections(*buffers), torch.cuda.Event(blocking=True))
    pending.arrived.record()
    return pending


def _pinned(like: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty(like.shape, dtype=dtype, device="cpu", pin_memory=True)
