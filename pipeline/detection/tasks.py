"""The unit of work that travels through the stages: some rows, and a note about them."""

import json
import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Protocol, Self

import pyarrow as pa

from pipeline import storage
from pipeline.sources import Member, Source, read_shard

CHUNK_BYTES = 32 << 20

ROWS = pa.schema(
    {
        "image": pa.string(),
        "version": pa.string(),
        "size": pa.int64(),
        "bytes": pa.large_binary(),
        "error": pa.string(),
        "shard": pa.string(),
        "shard_rows": pa.int64(),
    }
)


@dataclass
class Note:
    ticket: int  # one for each shard or group of loose files
    chunk: int = 0
    last: bool = True  # of its ticket's chunks
    unpack: int = 0  # for a shard that is still closed: how many images make a chunk
    shard_bytes: int = 0
    skipped: int = 0
    ignored: dict[str, int] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    precision: str = ""


class Stage(Protocol):
    precision: str

    def timed(self, rows: pa.Table, /) -> tuple[pa.Table, dict[str, float]]:
        """The stage's result, and the seconds that each phase of it took."""


@dataclass
class Task:
    note: Note
    rows: pa.Table

    @classmethod
    def of(cls, ticket: int, sources: Sequence[Source], size: int) -> Self:
        rows = [{"image": s.address, "version": s.version, "size": s.size} for s in sources]
        note = Note(ticket, unpack=size if sources[0].is_shard else 0)
        return cls(note, pa.Table.from_pylist(rows, ROWS))

    def through(self, stage: Stage) -> "Task":
        rows, seconds = stage.timed(self.rows)
        for phase, spent in seconds.items():
            self.note.seconds[phase] = self.note.seconds.get(phase, 0) + spent
        self.note.precision = stage.precision
        return Task(self.note, rows)

    def to_block(self) -> pa.Table:
        """One row, which Ray Data can neither split nor hold back. Nothing is copied."""
        batches = self.rows.combine_chunks().to_batches()
        rows = (batches or [pa.RecordBatch.from_pylist([], self.rows.schema)])[0].to_struct_array()
        nested = pa.LargeListArray.from_arrays([0, len(rows)], rows)
        return pa.table({"note": [json.dumps(asdict(self.note))], "rows": nested})

    @classmethod
    def from_block(cls, block: pa.Table) -> Self:
        (note,), (rows,) = block["note"], block["rows"]
        return cls(Note(**json.loads(note.as_py())), pa.Table.from_struct_array(rows.values))


def unpack(task: Task, finished: Collection[str] = ()) -> Iterator[Task]:
    """Cut a shard into chunks. A retry cuts it the same way, which Ray counts on."""
    (row,) = task.rows.to_pylist()
    shard = storage.Entry(row["image"], row["size"], row["version"])
    ignored: Counter[str] = Counter()
    note, members, start = Note(task.note.ticket), list[Member](), time.perf_counter()

    def chunk(shard_rows: int | None = None, **changes: object) -> Task:
        common: dict[str, object] = {"version": shard.version, "shard": shard.address}
        rows = [{"image": m.address, "bytes": m.data, "error": m.error, **common} for m in members]
        if rows:
            rows[-1]["shard_rows"] = shard_rows
        note.seconds["reading"] = time.perf_counter() - start
        return Task(replace(note, **changes), pa.Table.from_pylist(rows, ROWS))  # type: ignore[arg-type]

    count = 0
    for member in read_shard(shard, skip=finished, ignored=ignored):
        # Skipped bytes count too, so that a long stretch of them is not taken for a stall.
        if len(members) >= task.note.unpack or note.shard_bytes >= CHUNK_BYTES:
            yield chunk(last=False)
            note, members, start = Note(note.ticket, note.chunk + 1), [], time.perf_counter()
        count += 1
        note.shard_bytes += member.size
        if member.address in finished:
            note.skipped += 1
        else:
            members.append(member)
    yield chunk(count, ignored=dict(ignored))
