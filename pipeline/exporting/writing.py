"""What the writers share: a safe place to write, whole files, and text built by the column."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline import storage
from pipeline.errors import RunError, UsageError
from pipeline.retries import retried
from pipeline.tables import Output


def destination(output: Output, dest: str | os.PathLike[str], default_name: str | None) -> str:
    """Where to write: `dest`, or `default_name` inside it if it is a folder. Never in a table."""
    output.parts  # noqa: B018  (raises before anything is written, if there are no results)
    address = storage.canonical(dest)
    if default_name and (os.fspath(dest).endswith("/") or _is_folder(address)):
        address = storage.join(address, default_name)
    tables = tuple(storage.join(output.folder, table, "") for table in ("images", "detections"))
    if address == output.folder or f"{address}/".startswith(tables):
        raise UsageError(f"writing to {address} would mix other files into the run's tables")
    return address


def _is_folder(address: str) -> bool:
    return Path(address).is_dir() if storage.is_local(address) else bool(storage.names(address))


@contextmanager
def whole_file(address: str) -> Iterator[IO[bytes]]:
    """A file of any size that appears at `address` only if the block ends well."""
    local = storage.is_local(address)
    with retried("write")(_scratch_folder)(address) as folder:
        draft = Path(folder, "draft")
        try:
            with draft.open("wb") as file:
                yield file
        except OSError as error:
            if isinstance(error, UsageError):
                raise
            raise RunError(f"cannot write {address}: {error.strerror or error}") from error
        fs, path = storage.filesystem(address)
        publish = draft.replace if local else lambda _: fs.put_file(str(draft), path)
        retried("write")(publish)(address)


def _scratch_folder(address: str) -> tempfile.TemporaryDirectory[str]:
    """On the disk of a local `address`, so that publishing is a rename."""
    beside = Path(address).parent if storage.is_local(address) else None
    if beside and not beside.exists():
        beside.mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(prefix=".rayrcnn-", dir=beside)


def scoring(detections: pa.Table, min_score: float) -> pa.Table:
    """The rows that score at least `min_score`, as the table's own float32 has it."""
    enough = pc.field("score") >= pa.scalar(min_score, pa.float32())
    return detections.filter(enough) if min_score else detections


def as_text(
    tables: Iterable[pa.Table], encode: Callable[[pa.RecordBatch], pa.Buffer]
) -> Iterator[tuple[int, pa.Buffer]]:
    """Each batch's number of rows and its text, in order. Printing numbers takes every core."""
    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        for table in tables:
            batches = list(filter(len, table.to_batches(1 << 15)))
            yield from zip(map(len, batches), pool.map(encode, batches), strict=True)


def lines(*pieces: str | pa.Array | pa.ChunkedArray | np.ndarray) -> pa.Array:
    """Row by row, fixed text and columns side by side. Numbers take their shortest exact form."""
    text = pa.large_string()
    columns = [
        pa.scalar(piece, text) if isinstance(piece, str) else pc.cast(piece, text)
        for piece in pieces
    ]
    joined = pc.binary_join_element_wise(*columns, pa.scalar("", text))
    return joined.combine_chunks() if isinstance(joined, pa.ChunkedArray) else joined


def run_together(texts: pa.Array) -> pa.Buffer:
    """All of `lines`' rows as one piece of UTF-8."""
    whole = pa.LargeListArray.from_arrays([0, len(texts)], texts)
    return pc.binary_join(whole, pa.scalar("", texts.type))[0].as_buffer()
