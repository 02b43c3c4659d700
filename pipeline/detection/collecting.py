"""Takes finished tasks from a flow and commits them: often, and also when told to stop."""

import queue
import signal
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.detection.planning import Plan
from pipeline.detection.record import Record
from pipeline.detection.tasks import Task
from pipeline.errors import RunError
from pipeline.progress import Progress
from pipeline.sources.limits import NOT_A_FILE
from pipeline.tables.ledger import Ledger, fullness
from pipeline.tables.schema import DETECTIONS

COMMIT_EVERY = 20.0  # seconds
_TICK = 0.2


class Stopped(RunError):
    """A signal ended the run."""


class Flow(Protocol):
    def __iter__(self) -> Iterator[Task]: ...
    def waiting_for(self) -> str | None: ...
    def resources(self) -> str: ...


class Collector:
    def __init__(self, ledger: Ledger, plan: Plan, record: Record) -> None:
        self._ledger, self._plan, self._record = ledger, plan, record
        self.skipped, self.ignored = 0, Counter[str]()  # inside shards
        self._pending: list[pa.Table] = []
        self._pending_images = self._pending_detections = 0
        self._done = self._done_in_shards = self._shard_bytes = 0
        self._committed = time.monotonic()

    def collect(self, flow: Flow, stall_timeout: float) -> None:
        results: queue.Queue[Task | BaseException | None] = queue.Queue(1000)
        progress, moved = Progress(), time.monotonic()
        with _noting_signals() as signals:
            threading.Thread(target=_pump, args=(flow, results), daemon=True).start()
            try:
                while not signals or not results.empty():
                    try:
                        result = results.get(timeout=_TICK)
                    except queue.Empty:
                        if (awaited := flow.waiting_for()) is None:
                            moved = time.monotonic()
                        elif time.monotonic() - moved > stall_timeout:
                            raise RunError(self._stalled(flow, awaited, stall_timeout)) from None
                    else:
                        if result is None:
                            return
                        if isinstance(result, BaseException):
                            if signals:
                                break  # it may have reached the workers too
                            raise result
                        self.add(result)
                        moved = time.monotonic()
                    progress.show(self._done, self._total())
                    if time.monotonic() - self._committed > COMMIT_EVERY:
                        self.commit()
            finally:
                progress.close()
                self.commit()
            raise Stopped(
                f"stopped by {signals[0]} after {self._done:,} images, which are saved; "
                "run the same command to go on"
            )

    def add(self, task: Task) -> None:
        note, rows = task.note, task.rows
        if not self._done:
            self._record.mark_started()
        for phase, seconds in note.seconds.items():
            self._record.time[phase] += seconds
        self._record.facts["workers"]["precision"] = note.precision
        self.skipped += note.skipped
        self.ignored.update(note.ignored)
        self._done += len(rows)
        self._done_in_shards += len(rows) - rows["shard"].null_count
        self._shard_bytes += note.shard_bytes
        self._pending.append(rows)
        self._pending_images += len(rows)
        self._pending_detections += pc.sum(rows["num_detections"], min_count=0).as_py()
        if fullness(self._pending_images, self._pending_detections) >= 1:
            self.commit()

    def commit(self) -> None:
        pending, count = self._pending, self._pending_images
        self._pending, self._pending_images, self._pending_detections = [], 0, 0
        self._committed = time.monotonic()
        if not count:
            return
        with self._record.timing("committing"):
            images = pa.concat_tables(pending).combine_chunks()
            # A missing file has no version, so that it counts as changed if it comes back.
            missing = pc.equal(images["error"], NOT_A_FILE).fill_null(False)
            versions = pc.if_else(missing, "", images["version"])
            images = images.drop_columns("version").append_column("version", versions)
            boxes = images["detections"].combine_chunks()
            owners = images["image"].take(pc.list_parent_indices(boxes))
            detections = pa.table([owners, *boxes.flatten().flatten()], schema=DETECTIONS)
            self._ledger.commit(images, detections)

        summary, errors = self._record.summary, images["error"].drop_null().to_pylist()
        summary.processed += count - len(errors)
        summary.failed += len(errors)
        summary.detections += len(detections)
        causes = Counter(error.partition(":")[0] for error in errors)
        summary.failures = dict(Counter(summary.failures) + causes)
        self._record.save("running")

    def _total(self) -> int | None:
        """Shards are taken to hold as many images per byte as they have so far."""
        plan = self._plan
        if not plan.complete.is_set() or (plan.shards and not self._shard_bytes):
            return None
        per_byte = (self._done_in_shards + self.skipped) / max(self._shard_bytes, 1)
        return max(self._done, plan.loose + int(per_byte * plan.shard_bytes) - self.skipped)

    def _stalled(self, flow: Flow, awaited: str, timeout: float) -> str:
        cause = f"waiting for {awaited}" if self._done else "no worker has returned anything yet"
        return f"no progress for {timeout:.0f} s (--stall-timeout): {cause}, and {flow.resources()}"


def _pump(flow: Flow, results: queue.Queue[Task | BaseException | None]) -> None:
    try:
        for task in flow:
            results.put(task)
        results.put(None)
    except BaseException as error:
        results.put(error)


@contextmanager
def _noting_signals() -> Iterator[list[str]]:
    """The first SIGTERM or Ctrl-C is only noted. A second Ctrl-C interrupts."""
    received: list[str] = []

    def note(number: int, _: object) -> None:
        received.append("Ctrl-C" if number == signal.SIGINT else "SIGTERM")
        if received.count("Ctrl-C") > 1:
            raise KeyboardInterrupt

    numbers = (
        (signal.SIGINT, signal.SIGTERM)
        if threading.current_thread() is threading.main_thread()
        else ()
    )
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
