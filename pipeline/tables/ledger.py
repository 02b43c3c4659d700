"""The tables as their one writer sees them: each image has one row, from one model."""

import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pipeline.errors import UsageError
from pipeline.tables.index import COLUMNS, Index
from pipeline.tables.lease import Lease
from pipeline.tables.reading import Output, read_parquet, stated_model
from pipeline.tables.writing import PartWriter

# A part is full at either count.
PART_IMAGES = 50_000
PART_DETECTIONS = 1_000_000
MERGE_AT = 16  # parts that are under half full


def fullness(images: int, detections: int) -> float:
    return max(images / PART_IMAGES, detections / PART_DETECTIONS)


def check_same_model(output: str, theirs: dict[str, Any], ours: dict[str, Any]) -> None:
    differences = [
        f"{key} is {_short(theirs.get(key))} there and {_short(ours.get(key))} here"
        for key in theirs | ours
        if theirs.get(key) != ours.get(key)
    ]
    if differences:
        raise UsageError(
            f"{output} holds another model's results ({'; '.join(differences)}): "
            "use the same settings or a new OUTPUT"
        )


def _short(value: Any) -> str:
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
    return text if len(text) < 60 else f"{text[:40]}…"


class Ledger:
    def __init__(
        self, output: Output, lease: Lease, model: dict[str, Any], *, retry_failed: bool = False
    ) -> None:
        self._output, self._model, self._retry_failed = output, model, retry_failed
        self._writer = PartWriter(output, lease)
        self._renaming = threading.Lock()
        self.parts = self._writer.recover()  # a rewritten part keeps its position
        self._fullness: list[float] = []
        self.index = Index(self._read_all(), retry_failed=retry_failed)

    def _read_all(self) -> Iterator[pa.Table]:
        with ThreadPoolExecutor(8) as pool:
            ahead: deque[Future[pq.ParquetFile]] = deque()
            addresses = [self._output.address("images", part) for part in self.parts]
            for position, address in enumerate(addresses):
                upcoming = addresses[position + len(ahead) : position + 8]
                ahead.extend(pool.submit(read_parquet, name) for name in upcoming)
                file = ahead.popleft().result()
                check_same_model(
                    self._output.folder, stated_model(file.metadata, address), self._model
                )
                rows = file.read(COLUMNS)
                self._fullness.append(_fullness_of(rows))
                yield rows

    def finished_in(self, shard: str, version: str) -> list[str]:
        """The images of an unfinished shard that need no more work."""
        if not self.index.has_rows(shard, version):
            return []
        done = (pc.field("shard") == shard) & (pc.field("version") == version)
        done &= pc.field("image") != shard  # a verdict on the shard itself is reached afresh
        if self._retry_failed:
            done &= pc.field("status") == "ok"
        with self._renaming:
            parts = [self._read("images", home) for home in self.index.homes({shard})]
        return [image for rows in parts for image in rows.filter(done)["image"].to_pylist()]

    def commit(self, images: pa.Table, detections: pa.Table) -> None:
        """Add rows. Those that they supersede go first, so that none is ever seen twice."""
        files = set(pc.coalesce(images["shard"], images["image"]).unique().to_pylist())
        with self._renaming, ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda home: self._retire(home, images), self.index.homes(files)))
        self.parts.append(self._writer.add(images, detections, self._model))
        self._fullness.append(_fullness_of(images))

    def _retire(self, home: int, new: pa.Table) -> None:
        old = self._read("images", home)
        at = pc.index_in(old["shard"], new["shard"], skip_nulls=True)
        changed_shard = pc.not_equal(old["version"], new["version"].take(at)).fill_null(False)
        names = pa.chunked_array([*new["image"].chunks, new["shard"].unique().drop_null()])
        stale = pc.or_(changed_shard, pc.is_in(old["image"], names))
        if pc.any(stale).as_py():
            boxes = self._read("detections", home)
            boxes = boxes.filter(pc.invert(pc.is_in(boxes["image"], old["image"].filter(stale))))
            kept = old.filter(pc.invert(stale))
            self.parts[home] = self._writer.replace([self.parts[home]], kept, boxes, self._model)
            self._fullness[home] = _fullness_of(kept)

    def merge_small_parts(self) -> None:
        """The last thing that a run does, as it leaves the index out of date."""
        small = [home for home, share in enumerate(self._fullness) if share < 0.5]
        if len(small) < MERGE_AT:
            return
        groups, room = [], 0.0
        for home in small:
            if (room := room - self._fullness[home]) <= 0:
                groups.append(group := list[int]())
                room = 1 - self._fullness[home]
            group.append(home)
        with ThreadPoolExecutor(16) as pool:
            for group in (group for group in groups if len(group) > 1):
                images, detections = (
                    pa.concat_tables(pool.map(self._read, [table] * len(group), group))
                    for table in ("images", "detections")
                )
                old = [self.parts[home] for home in group]
                self._writer.replace(old, images, detections, self._model)

    def _read(self, table: str, home: int) -> pa.Table:
        return self._output.read(table, self.parts[home])


def _fullness_of(images: pa.Table) -> float:
    return fullness(len(images), pc.sum(images["num_detections"], min_count=0).as_py())
