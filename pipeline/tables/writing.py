"""Changes to the tables, in steps that a crash may cut anywhere without leaving a duplicate.

A part's detections file is written first. Its images file is the commit.

No store swaps several files at once, so a replacement is staged out of sight, with the names of
the parts it replaces. Then those are deleted, and only then is it published. Whoever finds a
staged part finishes those steps.
"""

import json
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any
from uuid import uuid4

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline import storage
from pipeline.tables.lease import Lease
from pipeline.tables.reading import Output, read_parquet
from pipeline.tables.schema import DETECTIONS, IMAGES, PART, STATE, file_metadata

_TABLES = ("detections", "images")  # in the order of writing
_REPLACES = "rayrcnn.replaces"
_LEFT_ASIDE = re.compile(rf"\.{PART.pattern}(\.\w+)?\.[0-9a-f]{{8}}\.tmp")


class PartWriter:
    def __init__(self, output: Output, lease: Lease) -> None:
        self._output, self._lease = output, lease
        self._staging = storage.join(output.folder, STATE, "staging")

    def recover(self) -> list[str]:
        """Finish or undo whatever a killed run left half done. Returns the committed parts."""
        for name in storage.names(self._staging):
            if name.endswith(".images") and PART.fullmatch(part := name.removesuffix(".images")):
                footer = read_parquet(self._staged("images", part)).metadata
                files = [storage.read(self._staged(table, part)) for table in _TABLES]
                self._swap(json.loads(footer.metadata[_REPLACES.encode()]), part, files)

        folders = [storage.join(self._output.folder, table) for table in _TABLES]
        listed = {folder: storage.names(folder) for folder in (*folders, self._staging)}
        parts = set(filter(PART.fullmatch, listed[folders[0]])) & set(listed[folders[1]])
        for folder, names in listed.items():
            for name in set(names) - parts:
                if PART.fullmatch(name.removesuffix(".detections")) or _LEFT_ASIDE.fullmatch(name):
                    self._lease.check()
                    storage.delete(storage.join(folder, name))
        return sorted(parts)

    def add(self, images: pa.Table, detections: pa.Table, model: dict[str, Any]) -> str:
        part, files = _new_name(), _encode(images, detections, file_metadata(model))
        self._write([self._output.address(table, part) for table in _TABLES], files)
        return part

    def replace(
        self, old: list[str], images: pa.Table, detections: pa.Table, model: dict[str, Any]
    ) -> str:
        metadata = file_metadata(model) | {_REPLACES: json.dumps(old)}
        part, files = _new_name(), _encode(images, detections, metadata)
        self._write([self._staged(table, part) for table in _TABLES], files)
        self._swap(old, part, files)
        return part

    def _swap(self, old: list[str], part: str, files: Sequence[bytes]) -> None:
        for table in reversed(_TABLES):
            for name in old:
                storage.delete(self._output.address(table, name))
        for table, data in zip(_TABLES, files, strict=True):
            self._lease.check()
            storage.write(self._output.address(table, part), data)
        for table in reversed(_TABLES):
            storage.delete(self._staged(table, part))

    def _write(self, addresses: list[str], files: Sequence[bytes]) -> None:
        for address, data in zip(addresses, files, strict=True):
            self._lease.check()
            storage.write(address, data)
            # Frozen between those two lines, we may have written behind a successor's back.
            if not self._lease.held():
                for written in reversed(addresses):
                    storage.delete(written)
                self._lease.check()

    def _staged(self, table: str, part: str) -> str:
        return storage.join(self._staging, f"{part}.{table}")


def write_part(folder: str, images: pa.Table, detections: pa.Table, model: dict[str, Any]) -> str:
    """Add rows from elsewhere to an OUTPUT as one part, unchecked. Absent columns are null."""
    output = Output(folder)
    for field in IMAGES:
        if field.name not in images.column_names:
            images = images.append_column(field, pa.nulls(len(images), field.type))
    with Lease(output.folder) as lease:
        return PartWriter(output, lease).add(images, detections, model)


def _new_name() -> str:
    return f"part-{datetime.now(UTC):%Y%m%dT%H%M%S}-{uuid4().hex[:12]}.parquet"


def _encode(images: pa.Table, detections: pa.Table, metadata: dict[str, str]) -> list[bytes]:
    files = []
    for rows, schema, repeated in (
        (detections, DETECTIONS, ["image", "label_id", "label"]),
        (images, IMAGES, ["version", "status", "error", "width", "height", "shard"]),
    ):
        sink = pa.BufferOutputStream()
        table = rows.select(schema.names).cast(schema).replace_schema_metadata(metadata)
        pq.write_table(table, sink, use_dictionary=repeated, row_group_size=1 << 17)
        files.append(sink.getvalue().to_pybytes())
    return files
