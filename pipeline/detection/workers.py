"""What Ray Data runs: the stages, wrapped so that an image that kills its worker is found."""

import pickle
import threading
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
import ray

import model
from pipeline.detection.tasks import Stage, Task, unpack
from pipeline.errors import RunError

# Fewer could be pre-emptions. The image is alone in its worker each time.
FATAL_ATTEMPTS = 3
KILLED_ITS_WORKER = "it kills its worker: a crash, or too little memory"


def feed(_: pa.Table, desk: Any) -> Iterator[pa.Table]:
    """The driver's tasks, for as long as it finds more."""
    if ray.get(desk.enter.remote("feed")):
        raise RunError("the process that hands out work died")  # a retry could not replay it
    while True:
        for task in ray.get(desk.take.remote()):
            if task is None:
                return
            yield pickle.loads(task).to_block()


class Unpacker:
    """An actor, since on a full node Ray ends a task's process between one task and the next."""

    def __init__(self, desk: Any) -> None:
        self._desk = desk

    def __call__(self, block: pa.Table) -> Iterator[pa.Table]:
        task = Task.from_block(block)
        if not task.note.unpack:
            yield block
            return
        note = task.note
        finished = ray.get(self._desk.finished.remote(note.ticket)) if note.skipped else ()
        for chunk in unpack(task, finished):
            yield chunk.to_block()


class _Worker:
    """Ray retries a dead worker's task. A retry goes image by image, and notes each at the desk."""

    _stage: Stage

    def __init__(self, desk: Any, threads: int) -> None:
        model.keep_freed_memory()
        import torch

        self._desk, self._alone = desk, threading.Lock()
        self._set_threads: Callable[[], None] = lambda: torch.set_num_threads(threads)
        self._set_threads()

    def __call__(self, block: pa.Table) -> pa.Table:
        self._set_threads()  # OpenMP keeps the count per thread
        task = Task.from_block(block)
        if self._enter(task.note.ticket, task.note.chunk) and len(task.rows):
            rows = pa.concat_tables(self._process_alone(task, i) for i in range(len(task.rows)))
            return Task(task.note, rows).to_block()
        return task.through(self._stage).to_block()

    def _process_alone(self, task: Task, position: int) -> pa.Table:
        row = task.rows.slice(position, 1)
        image = row["image"][0].as_py()
        with self._alone:
            if self._enter(image) >= FATAL_ATTEMPTS:
                return Task(task.note, _failed(row)).through(self._stage).rows
            result = Task(task.note, row).through(self._stage).rows
            ray.get(self._desk.leave.remote((type(self).__name__, image)))
            return result

    def _enter(self, *work: object) -> int:
        return ray.get(self._desk.enter.remote((type(self).__name__, *work)))


class Preprocessor(_Worker):
    def __init__(self, desk: Any, options: dict[str, Any]) -> None:
        super().__init__(desk, threads=1)  # its own threads take an image each
        from pipeline.detection.preprocessing import PreprocessStage

        self._stage = PreprocessStage(**options)


class Detector(_Worker):
    def __init__(self, desk: Any, builder: ray.ObjectRef, threads: int) -> None:
        super().__init__(desk, threads)
        from pipeline.detection.detecting import DetectStage

        self._stage = DetectStage(ray.get(builder)())


def _failed(row: pa.Table) -> pa.Table:
    for name, value in (("error", KILLED_ITS_WORKER), ("width", None), ("height", None)):
        if (at := row.schema.get_field_index(name)) >= 0:
            row = row.set_column(at, name, pa.array([value], row[name].type))
    return row
