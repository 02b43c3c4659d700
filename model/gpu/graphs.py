"""The forward pass as one CUDA graph for each shape of batch."""

import threading
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from model.roi_heads import BatchDetections
from model.transform import ImageBatch

MAX_GRAPHS = 512


class _Graph(NamedTuple):
    recording: torch.cuda.CUDAGraph
    inputs: ImageBatch
    outputs: BatchDetections


class Graphs:
    """Calls `forward` on the current stream, which must be the same one every time.

    A shape's first batch runs eagerly. That is its warm-up, so a short job wastes no pass. Its
    second is captured. All graphs share one memory pool and one buffer for their pixels, so a
    result must be copied out, on that stream, before the next call.
    """

    def __init__(self, forward: Callable[[ImageBatch], BatchDetections], *, budget: int) -> None:
        self._forward = forward
        self._budget = budget
        self.enabled = True
        # Nothing else uses this one, so other threads cannot add their events to a capture.
        self._capturing = torch.cuda.Stream()
        self._forget()

    def __call__(self, batch: ImageBatch) -> BatchDetections:
        shape = batch.pixels.shape
        if shape not in self._graphs:
            visit = (shape, threading.get_ident())  # cuDNN's plans and handles are per thread
            if self._held > self._budget or len(self._graphs) >= MAX_GRAPHS:
                self.release()
            if visit not in self._warm or not self.enabled:
                found = self._forward(batch)
                self._warm.add(visit)
                return found
            self._graphs[shape] = self._capture(batch)
        graph = self._graphs[shape]
        for static, part in zip(graph.inputs, batch, strict=True):
            static.copy_(part)
        graph.recording.replay()
        return graph.outputs

    def release(self) -> None:
        """Give all memory back. A pool shrinks only when its last graph is gone."""
        torch.cuda.current_stream().synchronize()
        self._forget()
        torch.cuda.empty_cache()

    def _forget(self) -> None:
        self._graphs: dict[torch.Size, _Graph] = {}
        self._warm: set[tuple[torch.Size, int]] = set()
        self._pool = torch.cuda.graph_pool_handle()
        self._pixels: Tensor | None = None
        self._held = 0  # bytes

    def _capture(self, batch: ImageBatch) -> _Graph:
        reserved = torch.cuda.memory_reserved()
        count = batch.pixels.numel()
        if self._pixels is None or len(self._pixels) < count:
            self._pixels = batch.pixels.new_empty(2 * count)  # earlier graphs keep the old one
        pixels = self._pixels[:count].view_as(batch.pixels)
        inputs = ImageBatch(pixels, *map(torch.empty_like, batch[1:]))

        # Not `torch.cuda.graph`, which would drain the card and free its caches at each capture.
        recording = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._capturing):
            recording.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                outputs = self._forward(inputs)
            finally:
                recording.capture_end()
        self._held += max(0, torch.cuda.memory_reserved() - reserved)
        return _Graph(recording, inputs, outputs)
