"""Keeps one GPU busy: while it computes one chunk of images, the next ones are on their way."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator

import torch

from model.engine import inference_model
from model.gpu.convolution import OverflowWatch, apply_cudnn_fusion
from model.gpu.graphs import Graphs
from model.gpu.self_check import check_kernels
from model.gpu.transfers import Download, download, upload
from model.precision import input_dtype
from model.roi_heads import BatchDetections
from model.transform import ImageBatch, Transform
from model.weights.checkpoint import Checkpoint

# Of the card's free memory. Eager passes keep about as much again as a batch takes.
BATCH_SHARE, GRAPHS_SHARE = 1 / 6, 1 / 2
# A batch this large leaves no layer short of work, and more would only hold host memory.
MAX_BATCH_PIXELS, MAX_BATCH_SIZE = 16 * 800 * 1344, 64
CHUNKS_AHEAD = 2

# Threads may share engines, but cuDNN's flags and a capture belong to the whole process.
_QUEUEING = threading.Lock()


class GpuEngine:
    def __init__(
        self,
        checkpoint: Checkpoint,
        *,
        device: torch.device,
        precision: str,
        score_threshold: float,
        fuse: bool = True,
    ) -> None:
        self.dtype = input_dtype(precision)
        self.score_threshold = score_threshold
        self._compute, self._uploads = torch.cuda.Stream(device), torch.cuda.Stream(device)
        self._watch = OverflowWatch()
        with _QUEUEING, torch.cuda.stream(self._compute):
            check_kernels(device, self.dtype)
            self.model = inference_model(checkpoint, self.dtype).to(device)
            if fuse and self.dtype != torch.float32:
                apply_cudnn_fusion(self.model, self._watch)
            free, _ = torch.cuda.mem_get_info()
            self.batch_size = self._warm_up(checkpoint, memory=free * BATCH_SHARE)
            self._graphs = Graphs(self.forward, budget=int(free * GRAPHS_SHARE))

    def stream(self, batches: Iterable[ImageBatch]) -> Iterator[BatchDetections]:
        chunks = []
        for pending, is_last in _ahead(self._submit_all(batches), CHUNKS_AHEAD):
            chunks.append(pending.wait())
            if is_last:
                yield BatchDetections(*map(torch.cat, zip(*chunks, strict=True)))
                chunks.clear()

    @torch.no_grad()
    def forward(self, batch: ImageBatch) -> BatchDetections:
        """One eager pass on the card, which never waits for it."""
        self._watch.reset()
        # TF32 would round fp32's inputs as coarsely as fp16 does.
        with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
            found = self.model.detect(batch, self.score_threshold)
        return found._replace(finite=self._watch.confirm(found.finite))

    def _warm_up(self, checkpoint: Checkpoint, *, memory: float) -> int:
        """Run one image of the largest canvas, and return how many such to run at once."""
        preset = checkpoint.preset
        canvas = Transform(preset.min_size, preset.max_size).canvas(
            preset.min_size, preset.max_size
        )
        noise = torch.randn(1, *canvas, 3, generator=torch.Generator().manual_seed(0))
        sizes = torch.tensor([canvas])
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        self.forward(upload(ImageBatch(noise, sizes, sizes), self.dtype, self._uploads))
        per_image = torch.cuda.max_memory_allocated() - before
        limits = (memory / per_image, MAX_BATCH_PIXELS / (canvas[0] * canvas[1]), MAX_BATCH_SIZE)
        return _power_of_two_within(min(limits))

    def _submit_all(self, batches: Iterable[ImageBatch]) -> Iterator[tuple[Download, bool]]:
        """Chunks are powers of two, so that a canvas has few shapes to plan and to capture."""
        for batch in batches:
            start, total = 0, len(batch.pixels)
            if not total:
                raise ValueError("a batch has no images")
            while start < total:
                size = _power_of_two_within(min(total - start, self.batch_size))
                if pending := self._submit(batch.select(slice(start, start + size))):
                    start += size
                    yield pending, start == total

    @torch.no_grad()
    def _submit(self, chunk: ImageBatch) -> Download | None:
        """Queue a chunk, or return None after lowering the batch size if it does not fit."""
        with _QUEUEING, torch.cuda.stream(self._compute):
            try:
                return download(self._graphs(upload(chunk, self.dtype, self._uploads)))
            except torch.OutOfMemoryError:
                if len(chunk.pixels) == 1 and not self._graphs.enabled:
                    raise
            # Out here, where the exception no longer holds the failed pass's tensors.
            self._graphs.release()
            if len(chunk.pixels) == 1:
                self._graphs.enabled = False  # their pool is the last memory to spare
            else:
                self.batch_size = len(chunk.pixels) // 2
            return None


def _power_of_two_within(limit: float) -> int:
    return 1 << max(int(limit), 1).bit_length() - 1


def _ahead(items: Iterator[tuple[Download, bool]], count: int) -> Iterator[tuple[Download, bool]]:
    """Each item, but only once the `count` after it have been made."""
    queue: deque[tuple[Download, bool]] = deque()
    for item in items:
        queue.append(item)
        if len(queue) > count:
            yield queue.popleft()
    yield from queue
