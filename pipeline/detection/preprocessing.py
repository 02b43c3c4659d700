"""The first stage: addresses or encoded bytes in, normalized and padded pixels out."""

import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import torch

import model
from pipeline import storage
from pipeline.sources import read_image

Batch: TypeAlias = pa.Table | Mapping[str, Any]

# What this stage adds for the next one, and that one removes.
PIXEL_COLUMNS = ["pixels", "dtype", "canvas", "resized"]
_PAIR = pa.list_(pa.int32(), 2)


@dataclass
class _Image:
    data: bytes | None
    error: str | None
    size: tuple[int, int] | None = None  # height, width
    canvas: tuple[int, int] = (0, 0)


class PreprocessStage:
    """Reads, decodes, resizes, normalizes and pads, for a detector with these settings.

    Takes rows with `bytes`, or with an address in `image` or `path`. Returns them sorted by canvas,
    without `bytes`, and with `error`, `width`, `height` and the pixels. A bad image gets an error.
    """

    def __init__(
        self,
        min_size: int = 800,
        max_size: int = 1333,
        *,
        precision: str = "auto",
        device: str = "auto",
        threads: int = 1,
    ) -> None:
        self._transform = model.Transform(min_size, max_size)
        self.precision = model.choose_precision(precision, device)
        self._dtype = model.input_dtype(self.precision)
        self._readers = ThreadPoolExecutor(storage.CONNECTIONS)
        self._decoders = ThreadPoolExecutor(threads)

    def __call__(self, batch: Batch) -> pa.Table:
        return self.timed(batch)[0]

    def timed(self, batch: Batch) -> tuple[pa.Table, dict[str, float]]:
        rows = batch if isinstance(batch, pa.Table) else pa.table(dict(batch))
        start = time.perf_counter()
        images = self._read(rows)
        read = time.perf_counter()

        # With the canvases known from the headers, each image is written once, next to its like.
        order = sorted(range(len(images)), key=lambda i: images[i].canvas)
        images = [images[i] for i in order]
        lengths = [i.canvas[0] * i.canvas[1] * 3 * self._dtype.itemsize for i in images]
        offsets = np.cumsum([0, *lengths], dtype=np.int64)
        buffer = pa.allocate_buffer(offsets[-1])
        slots = np.split(np.frombuffer(buffer, np.uint8), offsets[1:-1])
        list(self._decoders.map(self._decode, images, slots))

        sizes = [image.size or (None, None) for image in images]
        added = {
            "error": pa.array([image.error for image in images], pa.string()),
            "width": pa.array([size[1] for size in sizes], pa.int32()),
            "height": pa.array([size[0] for size in sizes], pa.int32()),
            "pixels": pa.Array.from_buffers(
                pa.large_binary(), len(images), [None, pa.py_buffer(offsets), buffer]
            ),
            "dtype": pa.repeat(str(self._dtype).removeprefix("torch."), len(images)),
            "canvas": pa.array([image.canvas for image in images], _PAIR),
            "resized": pa.array(
                [self._transform.resized(*i.size) if i.size else (0, 0) for i in images], _PAIR
            ),
        }
        kept = [name for name in rows.column_names if name not in (*added, "bytes")]
        indices = pa.array(order, pa.int64())
        result = pa.table({name: rows[name].take(indices) for name in kept} | added)
        return result, {"reading": read - start, "preprocessing": time.perf_counter() - read}

    def _read(self, rows: pa.Table) -> list[_Image]:
        def column(*names: str) -> list[Any]:
            name = next((name for name in names if name in rows.column_names), None)
            return rows[name].to_pylist() if name else [None] * len(rows)

        columns = column("image", "path"), column("size"), column("bytes"), column("error")
        remote = any(
            data is None and not storage.is_local(address or "")
            for address, data in zip(columns[0], columns[2], strict=True)
        )
        return list((self._readers if remote else self._decoders).map(self._open, *columns))

    def _open(
        self, address: str | None, size: int | None, data: bytes | None, error: str | None
    ) -> _Image:
        if error or (data is None and address is None):
            return _Image(None, error or "the row has no `bytes`, `image` or `path`")
        try:
            data = read_image(str(address), size or 0) if data is None else data
            width, height = model.upright_size(data)
        except model.ImageError as fault:
            return _Image(None, str(fault))
        return _Image(data, None, (height, width), self._transform.canvas(height, width))

    def _decode(self, image: _Image, slot: np.ndarray) -> None:
        if image.data is None:
            return
        try:
            pixels = model.decode_image(image.data)
            if pixels.shape[:2] != image.size:
                raise model.ImageError("the file is damaged: its header gives another size")
        except model.ImageError as fault:
            image.error, image.size, slot[:] = str(fault), None, 0
        else:
            self._transform.batch(
                [pixels], self._dtype, out=torch.from_numpy(slot).view(self._dtype)
            )
