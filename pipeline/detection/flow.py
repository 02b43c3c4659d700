"""Runs a plan's tasks through Ray Data, and accounts for every one of them."""

import pickle
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from math import ceil
from typing import Any, Self

import pyarrow as pa
import ray
import ray.data

from pipeline.detection import workers
from pipeline.detection.desk import Desk
from pipeline.detection.planning import Plan
from pipeline.detection.recipe import Recipe
from pipeline.detection.sizing import Layout, Pool, lay_out
from pipeline.detection.tasks import Task
from pipeline.errors import RunError, UsageError

# Ray spends some 30 ms of CPU on each task. Longer ones would leave detectors idle at the end.
TASK_SECONDS = 2.0
TASK_IMAGES = 64
TASK_PIXEL_BYTES = {"cpu": 128 << 20, "cuda": 400 << 20}


@dataclass
class _Ticket:
    address: str
    received: int = 0
    expected: int | None = None


class RayFlow:
    """Iterate for the finished tasks, in any order."""

    def __init__(
        self,
        plan: Plan,
        recipe: Recipe,
        finished_in: Callable[[str, str], list[str]],
        max_gpus: int | None,
    ) -> None:
        self._plan, self._recipe, self._finished_in = plan, recipe, finished_in
        self._only_loose = plan.complete.is_set() and not plan.shards
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        images = plan.loose if self._only_loose else None
        self._layout = layout = lay_out(nodes, recipe.usable_device, images, max_gpus)
        self.workers = asdict(layout)

        half = layout.device == "cuda" and recipe.precision != "fp32"
        sizes = recipe.preprocessing(layout.device)
        self._image_bytes = sizes["min_size"] * sizes["max_size"] * 3 * (2 if half else 4)
        self._max_size = max(
            1, min(TASK_IMAGES, TASK_PIXEL_BYTES[layout.device] // self._image_bytes)
        )
        first = TASK_IMAGES if layout.device == "cuda" else recipe.images_per_task
        self._size = min(first, self._max_size)
        self._loose_given = 0
        self._slots = 4 * (layout.detectors.max_size + layout.preprocessors.max_size)

        self._open: dict[int, _Ticket] = {}
        self._room = threading.Semaphore(self._slots)
        self._closed = False
        self._error: Exception | None = None

    def __enter__(self) -> Self:
        warnings.filterwarnings("ignore", "The m..imum number of concurrent")  # of a small run
        # On the driver's node, as the run cannot outlive that one anyway.
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        self._desk: Any = ray.remote(Desk).options(num_cpus=0, label_selector=here).remote()
        self._dataset = self._build(self._layout, here)
        self._executor = self._dataset._create_executor()  # no public call can end a run early
        threading.Thread(target=self._hand_out, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True
        self._room.release()
        self._executor.shutdown(force=True)
        ray.kill(self._desk)

    def __iter__(self) -> Iterator[Task]:
        try:
            for bundle in self._dataset._build_bundle_iterator(self._executor):
                references: Any = list(bundle.block_refs)
                for block in ray.get(references):
                    if len(block):
                        yield self._receive(Task.from_block(block))
        except ray.exceptions.RayError as error:
            raise _explained(error) from error
        if self._error:
            raise self._error
        if self._open:
            raise RunError(f"Ray lost the work on {self.waiting_for()}")

    def waiting_for(self) -> str | None:
        """The oldest unfinished file, unless only the listing is awaited."""
        return next((ticket.address for ticket in list(self._open.values())), None)

    def resources(self) -> str:
        free, total = ray.available_resources(), ray.cluster_resources()
        shares = (f"{free.get(n, 0):.3g} of {total.get(n, 0):.3g} {n}s" for n in ("CPU", "GPU"))
        return f"the cluster has {' and '.join(shares)} free"

    def _build(self, layout: Layout, here: dict[str, str]) -> ray.data.Dataset:
        def pool(pool: Pool, *, calls: int, queued: int) -> dict[str, Any]:
            actors = ray.data.ActorPoolStrategy(
                min_size=pool.size,
                max_size=pool.max_size,
                max_concurrent_calls_per_actor=calls,
                max_tasks_in_flight_per_actor=calls + queued,
                enable_true_multi_threading=calls > 1,
            )
            return {"compute": actors, "num_cpus": pool.cpus, "num_gpus": pool.gpus, **blocks}

        on_gpu = layout.device == "cuda"
        # A task is one row. Ray Data gives a GPU only to a stage that states its batch size.
        blocks: dict[str, Any] = {"batch_size": 1, "batch_format": "pyarrow"}
        tasks = ray.data.from_blocks([pa.table({"start": [0]})])
        context = tasks.context
        context.target_max_block_size = 1  # pass each task on as soon as it is yielded
        context._max_num_blocks_in_streaming_gen_buffer = self._slots // 2  # per turn
        context.execution_no_progress_timeout_s = -1  # a long listing is no stall
        context.enable_progress_bars = context.print_on_execution_start = False
        context.issue_detectors_config.detectors = []
        context.execution_options.resource_limits = ray.data.ExecutionResources.for_limits(
            object_store_memory=self._slots * self._size * self._image_bytes
        )

        desk = (self._desk,)
        tasks = tasks.map_batches(
            workers.feed, fn_args=desk, num_cpus=0, label_selector=here, **blocks
        )
        if not self._only_loose:
            tasks = tasks.map_batches(
                workers.Unpacker,
                fn_constructor_args=desk,
                # Nothing is queued, as it could be behind a huge shard.
                **pool(layout.unpackers, calls=2, queued=0),
            )
        options = self._recipe.preprocessing(layout.device) | {
            "threads": layout.preprocessors.threads
        }
        tasks = tasks.map_batches(
            workers.Preprocessor,
            fn_constructor_args=(*desk, options),
            # One call waits for the store while the other decodes.
            **pool(layout.preprocessors, calls=2, queued=2 if on_gpu else 6),
        )
        builder = ray.put(self._recipe.builder(layout.device))
        return tasks.map_batches(
            workers.Detector,
            fn_constructor_args=(*desk, builder, layout.detectors.threads),
            # A GPU stages one task while it computes another.
            **pool(layout.detectors, calls=1 + on_gpu, queued=1 + on_gpu),
        )

    def _hand_out(self) -> None:
        try:
            for number, sources in enumerate(self._plan.tasks(self._loose_task_size)):
                self._room.acquire()
                if self._closed:
                    return
                task, first = Task.of(number, sources, self._size), sources[0]
                finished = self._finished_in(first.address, first.version) if first.is_shard else []
                task.note.skipped = len(finished)
                self._loose_given += 0 if first.is_shard else len(sources)
                self._open[number] = _Ticket(first.address)
                ray.get(self._desk.put.remote(pickle.dumps(task), number, set(finished)))
        except Exception as error:
            self._error = error
        if not self._closed:
            with suppress(ray.exceptions.RayError):
                ray.get(self._desk.put.remote(None))

    def _loose_task_size(self) -> int:
        """Tasks shrink towards the end, so that the detectors finish together."""
        if not self._plan.complete.is_set():
            return self._size
        left = self._plan.loose - self._loose_given
        return min(self._size, ceil(left / (2 * self._layout.detectors.max_size)))

    def _receive(self, task: Task) -> Task:
        note, ticket = task.note, self._open[task.note.ticket]
        ticket.received += 1
        if note.last:
            ticket.expected = note.chunk + 1
        if ticket.received == ticket.expected:
            del self._open[note.ticket]
            self._room.release()
        if self._layout.device == "cpu" and (detected := task.rows["error"].null_count):
            fitting = int(TASK_SECONDS * detected / note.seconds["detecting"])
            self._size = max(1, min(fitting, 2 * self._size, self._max_size))
        return task


def _explained(error: Exception) -> Exception:
    """One line for an error that Ray has wrapped in tracebacks."""
    lines = [line for line in str(error).splitlines() if line.strip()]
    for line in lines:
        for kind in (UsageError, RunError):
            if cause := line.partition(f"{kind.__module__}.{kind.__name__}: ")[2]:
                return RunError(cause)
    causes = [line for line in lines if not line[0].isspace() and "Error: " in line]
    return RunError(f"a worker failed: {(causes or lines or [type(error).__name__])[0]}")
