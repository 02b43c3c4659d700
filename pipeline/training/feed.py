"""Run a worker's `Loader` ahead of it, in a pool of Ray Data actors on the worker's own node."""

import pickle
from collections.abc import Iterator
from threading import Event
from typing import Any

import numpy as np
import ray
import ray.data
import torch
from ray.data._internal.execution.execution_callback import ExecutionCallback

from pipeline.errors import RunError, UsageError
from pipeline.training.loading import Loader, Work

_WORKS_PER_EXECUTION = 5000  # Ray Data plans every block of an execution before it starts
_BYTES_AHEAD = 512 << 20


def feed(loader: Loader, indices: range, *, actors: int, pinned: bool) -> Iterator[Work]:
    """`loader[i]` for each of `indices`, in order. `pinned` pixels upload to a GPU unattended."""
    context = ray.data.DataContext.get_current()
    context.custom_execution_callback_classes = [_OnDemand]
    context.execution_no_progress_timeout_s = -1  # a slow step or save is no stall
    context.issue_detectors_config.detectors = []
    context.execution_options.preserve_order = True
    context.execution_options.resource_limits = ray.data.ExecutionResources.for_limits(
        object_store_memory=_BYTES_AHEAD
    )
    shared = ray.put(loader)
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    for first in range(indices.start, indices.stop, _WORKS_PER_EXECUTION):
        count = min(_WORKS_PER_EXECUTION, indices.stop - first)
        numbers = [{"index": index} for index in range(first, first + count)]
        rows = ray.data.from_items(numbers, override_num_blocks=count).map_batches(
            _LoadingActor,
            fn_constructor_args=[shared],
            batch_size=None,
            compute=ray.data.ActorPoolStrategy(size=actors),
            num_cpus=0,  # the worker has reserved theirs, so they can never wait for one
            label_selector=here,
        )
        for row in rows.iter_batches(batch_size=None):
            _OnDemand.waiting.clear()
            try:
                yield _unpack(row, loader.dtype, pinned)
            finally:
                _OnDemand.waiting.set()


class _OnDemand(ExecutionCallback):
    """Lets Ray Data's scheduler run only while the worker waits for data, and once in each step.

    Once it is far enough ahead, it would spin on a whole core and take the GIL from training.
    """

    waiting = Event()
    waiting.set()

    def on_execution_step(self, executor: Any) -> None:
        self.waiting.wait(timeout=1)


class _LoadingActor:
    def __init__(self, loader: "ray.ObjectRef[Loader]") -> None:
        self.loader = ray.get(loader)
        torch.set_num_threads(1)

    def __call__(self, numbers: dict[str, Any]) -> dict[str, Any]:
        """One row. The pixels travel as plain bytes, since Arrow has no bf16."""
        (index,) = numbers["index"].tolist()
        try:
            work = self.loader[index]
        except (UsageError, RunError) as error:
            return {"pixels": np.zeros((1, 1), np.uint8), "rest": [pickle.dumps(error)]}
        pixels = work.batch.pixels
        rest = work._replace(batch=work.batch._replace(pixels=pixels.to("meta")))
        return {"pixels": _bytes_of(pixels)[None], "rest": [pickle.dumps(rest)]}


def _unpack(row: dict[str, Any], dtype: torch.dtype, pinned: bool) -> Work:
    work = pickle.loads(row["rest"][0])
    if isinstance(work, Exception):
        raise work
    pixels = torch.empty(work.batch.pixels.shape, dtype=dtype, pin_memory=pinned)
    _bytes_of(pixels)[:] = row["pixels"][0]
    return work._replace(batch=work.batch._replace(pixels=pixels))


def _bytes_of(pixels: torch.Tensor) -> np.ndarray:
    return pixels.view(-1).view(torch.uint8).numpy()
