"""Reads an OUTPUT folder, finished or still being written."""

import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline import storage
from pipeline.errors import RunError, UsageError
from pipeline.tables.schema import FORMAT, PART, RUNS, SCHEMAS


class Output:
    """The committed rows of an OUTPUT. `table` is always "images" or "detections"."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = storage.canonical(folder)

    @cached_property
    def parts(self) -> list[str]:
        """Names of the committed parts. An image's row and its boxes are in the same part."""
        if not (parts := sorted(self.listed("images") & self.listed("detections"))):
            raise UsageError(f"{self.folder} holds no results of `rayrcnn detect`")
        return parts

    @cached_property
    def model(self) -> dict[str, Any]:
        """Everything that decided the results, `labels` and `label_ids` included."""
        return self.model_of(self.parts[0])

    def runs(self, last: int | None = None) -> list[dict[str, Any]]:
        """The record of each run, or of the `last` few, oldest first."""
        folder = storage.join(self.folder, RUNS)
        names = [name for name in storage.names(folder) if name.endswith(".json")]
        addresses = [storage.join(folder, name) for name in names[-(last or 0) :]]
        with ThreadPoolExecutor(16) as pool:
            return [json.loads(data) for data in pool.map(storage.read, addresses)]

    def scan(self, table: str, columns: list[str] | None = None) -> Iterator[pa.Table]:
        """One part at a time, so memory does not grow with the run."""
        return (self.read(table, part, columns) for part in self.parts)

    def table(self, table: str, columns: list[str] | None = None) -> pa.Table:
        return pa.concat_tables(self.scan(table, columns))

    def read(self, table: str, part: str, columns: list[str] | None = None) -> pa.Table:
        return read_parquet(self.address(table, part)).read(columns)

    def footer(self, table: str, part: str) -> pq.FileMetaData:
        with storage.open_file(self.address(table, part)) as file:
            try:
                return pq.read_metadata(file)
            except pa.ArrowInvalid as error:
                raise _damaged(self.address(table, part)) from error

    def model_of(self, part: str) -> dict[str, Any]:
        return stated_model(self.footer("images", part), self.address("images", part))

    def address(self, table: str, part: str) -> str:
        assert table in SCHEMAS
        return storage.join(self.folder, table, part)

    def listed(self, table: str) -> set[str]:
        return set(filter(PART.fullmatch, storage.names(storage.join(self.folder, table))))


def read_parquet(address: str) -> pq.ParquetFile:
    try:
        return pq.ParquetFile(pa.BufferReader(storage.read(address)))
    except pa.ArrowInvalid as error:
        raise _damaged(address) from error


def _damaged(address: str) -> RunError:
    return RunError(f"{address} is damaged: delete it, and detect will do its images again")


def stated_model(footer: pq.FileMetaData, address: str) -> dict[str, Any]:
    metadata = footer.metadata or {}
    if metadata.get(b"rayrcnn.format") != FORMAT.encode():
        raise UsageError(f"{address} is not in table format {FORMAT}, which this version reads")
    return json.loads(metadata[b"rayrcnn.model"])
