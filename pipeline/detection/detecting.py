"""The second stage: pixels in, a list of boxes per image out."""

import time
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import torch

import model
from pipeline import weights as sources
from pipeline.detection.preprocessing import PIXEL_COLUMNS
from pipeline.errors import RunError, UsageError
from pipeline.tables.schema import DETECTIONS

_BOX = list(DETECTIONS)[1:]


class DetectStage:
    """Runs a detector over the rows of `PreprocessStage`.

    `weights` is a built detector, a checkpoint, or what `--weights` takes; `options` are
    `model.Detector`'s. The pixels are replaced by `status`, `num_detections` and `detections`.
    """

    def __init__(self, weights: Any = model.DEFAULT_WEIGHTS, **options: Any) -> None:
        if not hasattr(weights, "stream") and not isinstance(weights, model.Checkpoint):
            loading = {"preset", "labels", "min_size", "max_size"} & options.keys()
            weights = sources.load(weights, **{name: options.pop(name) for name in loading})
        self.detector = (
            weights if hasattr(weights, "stream") else model.Detector(weights, **options)
        )
        self.precision: str = self.detector.precision
        self._labels = pa.array(self.detector.checkpoint.labels, pa.string())
        self._label_ids = pa.array(self.detector.checkpoint.label_ids, pa.int32())

    def __call__(self, rows: pa.Table) -> pa.Table:
        if not isinstance(rows, pa.Table):
            raise UsageError('DetectStage needs Arrow tables: pass batch_format="pyarrow"')
        ok = rows["error"].is_null().to_numpy()
        counts = [np.empty(0, np.int32)]
        boxes, scores = [np.empty((0, 4), np.float32)], [np.empty(0, np.float32)]
        classes = [np.empty(0, np.int64)]
        for found in self.detector.stream(self._batches(rows)):
            real = np.arange(found.scores.shape[1]) < found.counts.numpy()[:, None]
            counts.append(real.sum(1))
            boxes.append(found.boxes.numpy()[real])
            scores.append(found.scores.numpy()[real])
            classes.append(found.classes.numpy()[real])

        per_row = np.zeros(len(rows), np.int32)
        per_row[ok] = np.concatenate(counts)
        positions = np.concatenate(classes) - 1
        fields = [*np.concatenate(boxes).T, np.concatenate(scores)]
        fields += [self._label_ids.take(positions), self._labels.take(positions)]
        detections = pa.ListArray.from_arrays(
            np.cumsum([0, *per_row]), pa.StructArray.from_arrays(fields, fields=_BOX)
        )
        return (
            rows.drop_columns(PIXEL_COLUMNS)
            .append_column("status", pa.array(np.where(ok, "ok", "failed"), pa.string()))
            .append_column("num_detections", pa.array(per_row))
            .append_column("detections", detections)
        )

    def timed(self, rows: pa.Table) -> tuple[pa.Table, dict[str, float]]:
        start = time.perf_counter()
        try:
            return self(rows), {"detecting": time.perf_counter() - start}
        except (OverflowError, model.PrecisionError) as error:  # the model's fault, not an image's
            raise RunError(str(error)) from error

    def _batches(self, rows: pa.Table) -> Iterator[model.ImageBatch]:
        """Neighbours on one canvas, as views of the rows' own memory."""
        for chunk in rows.to_batches():
            images = chunk.select(["error", "dtype", "canvas", "resized", "height", "width"])
            run: list[dict[str, Any]] = []
            for position, image in enumerate([*images.to_pylist(), {"error": "the end"}]):
                if run and (
                    image["error"] is not None
                    or len(run) == self.detector.batch_size
                    or (image["canvas"], image["dtype"]) != (run[0]["canvas"], run[0]["dtype"])
                ):
                    yield self._view(chunk["pixels"][position - len(run) : position], run)
                    run = []
                if image["error"] is None:
                    run.append(image)

    def _view(self, column: pa.Array, images: list[dict[str, Any]]) -> model.ImageBatch:
        _, offsets, data = column.buffers()
        start, end = np.frombuffer(offsets, np.int64)[[column.offset, column.offset + len(column)]]
        with warnings.catch_warnings(action="ignore"):  # read-only, and nothing writes to it
            pixels = torch.from_numpy(np.frombuffer(data[start:end], np.uint8))
        pixels = pixels.view(getattr(torch, images[0]["dtype"]))
        originals = [(image["height"], image["width"]) for image in images]
        resized = [tuple(image["resized"]) for image in images]
        if resized != [self.detector.transform.resized(*size) for size in originals]:
            raise UsageError(f"PreprocessStage needs the sizes of this {self.detector.transform}")
        return model.ImageBatch(
            pixels.view(len(images), *images[0]["canvas"], 3).to(self.detector.input_dtype),
            torch.tensor(resized),
            torch.tensor(originals),
        )
