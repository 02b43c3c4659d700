"""Lists of addresses: text, CSV or Parquet, and S3 Inventory reports."""

import csv
import gzip
import io
import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any
from urllib.parse import unquote_plus

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline import storage
from pipeline.errors import UsageError
from pipeline.sources.kinds import IMAGE, PARQUET, TAR, kind_of

MAX_LINE = 1 << 16
HEAD_LINES = 10
_WHICH_COLUMN = "cannot tell which column has the addresses; name it `path`"
# Headers are compared by their letters alone.
_ADDRESS_COLUMNS = (
    *("address", "uri", "url", "path", "imageuri", "imageurl", "imagepath", "s3uri", "filepath"),
    *("image", "file", "filename", "key"),
)
_OTHER_COLUMNS = ("bucket", "size", "etag", "islatest", "isdeletemarker")
# A bucket, a key, and a size, time or ETag among the rest. Only its report says which is which.
_INVENTORY_LINE = re.compile(
    r'"[a-z0-9.-]{3,63}","[^" :]+",.*"(\d+|[\d-]+T[\d:.]+Z|[0-9a-f-]{32,})"'
)

Row = dict[str, Any]


def read_manifest(address: str) -> Iterator[storage.Entry]:
    """The files that it names. Where it gives no ETag and size, the version is empty."""
    try:
        for row in _rows(address):
            if entry := _entry(row, address):
                yield entry
    except UsageError:
        raise
    except UnicodeDecodeError as error:
        raise UsageError(f"the manifest {address} is not UTF-8 text") from error
    except (ValueError, OSError, EOFError, csv.Error) as error:
        raise UsageError(f"cannot use the manifest {address}: {error}") from error


def _entry(row: Row, manifest: str) -> storage.Entry | None:
    if _says(row, "islatest") == "false" or _says(row, "isdeletemarker") == "true":
        return None
    if row.get("bucket") and row.get("key"):
        name = f"s3://{row['bucket']}/{row['key']}"
    else:
        name = next((str(row[c] or "") for c in _ADDRESS_COLUMNS if c in row), "").strip()
    if not name or name.endswith("/"):
        return None
    if storage.is_local(name) and not name.startswith(("/", "~/")):
        name = storage.join(manifest.rpartition("/")[0], name.removeprefix("./"))
    if _says(row, "etag") and _says(row, "size").isdigit() and not storage.is_local(name):
        return storage.Entry(storage.canonical(name), int(row["size"]), row["etag"].strip('"'))
    return storage.Entry(storage.canonical(name), -1, "")


def _says(row: Row, column: str) -> str:
    return "" if row.get(column) is None else str(row[column]).lower()


def _rows(address: str) -> Iterator[Row]:
    name = address.lower().removesuffix(".gz")
    if name.endswith(".json"):
        return _inventory_rows(address)
    if kind_of(name) == PARQUET:
        return _parquet_rows(address)
    if name.endswith((".csv", ".tsv")):
        return _csv_rows(_lines(address))
    lines = (line.strip() for line in _lines(address) if not line.startswith("# "))
    return ({"address": re.sub(r'^"(.*)"$', r"\1", line)} for line in lines)


def _lines(address: str) -> Iterator[str]:
    with storage.open_file(address, 8 << 20) as file:
        stream: Any = gzip.open(file) if address.lower().endswith(".gz") else file  # noqa: SIM115
        text = io.TextIOWrapper(stream, encoding="utf-8-sig")
        while line := text.readline(MAX_LINE):
            if len(line) == MAX_LINE or "\0" in line:
                raise ValueError(f"it is not UTF-8 text with lines under {MAX_LINE:,} characters")
            if line.strip():
                yield line


def _csv_rows(lines: Iterator[str]) -> Iterator[Row]:
    head = list(islice(lines, HEAD_LINES))
    if not head:
        return
    if _INVENTORY_LINE.match(head[0]):
        raise ValueError("it looks like a part of an S3 Inventory; give the report's manifest.json")
    delimiter = next((mark for mark in "\t;" if _divides(mark, head)), ",")
    reader = csv.reader(chain(head, lines), delimiter=delimiter, skipinitialspace=True)
    rows = ([cell.strip() for cell in cells] for cells in reader)
    for cells in islice(rows, HEAD_LINES):  # titles and unknown headers are passed over
        if _is_header(cells):
            header = list(map(_letters, cells))
            break
        header = ["address" if _is_address(cell) else "" for cell in cells]
        if header.count("address") == 1:
            rows = chain([cells], rows)  # type: ignore[assignment]
            break
        if "address" in header:
            raise ValueError(_WHICH_COLUMN)
    else:
        raise ValueError(_WHICH_COLUMN)
    for cells in rows:
        if any(cells[len(header) :]):
            raise ValueError(f"the row {delimiter.join(cells)!r} has more columns than the first")
        yield dict(zip(header, cells, strict=False))


def _divides(mark: str, lines: list[str]) -> bool:
    """Whether `mark` is on every line from the header on, outside quotes."""
    bare = [re.sub(r'"[^"]*"', "", line) for line in lines]
    start = next((i for i, line in enumerate(bare) if re.search(r"[,;\t]", line)), 0)
    return all(mark in line for line in bare[start:])


def _inventory_csv_rows(address: str, header: list[str]) -> Iterator[Row]:
    for row in csv.DictReader(_lines(address), header):
        yield row | {"key": unquote_plus(row["key"] or "")}  # only the CSV form encodes its keys


def _parquet_rows(address: str) -> Iterator[Row]:
    with storage.open_file(address) as file:
        parquet = pq.ParquetFile(file)
        fields = [field for field in parquet.schema_arrow if not pa.types.is_nested(field.type)]
        known = [f.name for f in fields if _letters(f.name) in _ADDRESS_COLUMNS + _OTHER_COLUMNS]
        if not _is_header(known):
            raise ValueError("it has no column of addresses; name one `path`")
        for batch in parquet.iter_batches(10_000, columns=known):
            yield from batch.rename_columns(list(map(_letters, batch.schema.names))).to_pylist()


def _inventory_rows(address: str) -> Iterator[Row]:
    try:
        report = json.loads(storage.read(address))
        bucket = report["destinationBucket"].rpartition(":")[2]
        files = [f"s3://{bucket}/{file['key']}" for file in report["files"]]
        form, header = report["fileFormat"], list(map(_letters, report["fileSchema"].split(",")))
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError("of JSON, only an S3 Inventory's manifest.json is read") from error
    if form not in ("CSV", "Parquet"):
        raise ValueError(f"the inventory is in {form}; choose CSV or Parquet")
    for file in files:
        yield from _inventory_csv_rows(file, header) if form == "CSV" else _parquet_rows(file)


def _letters(name: str) -> str:
    return re.sub(r"[\s_\"-]", "", name.lower())


def _is_header(cells: list[str]) -> bool:
    named = any(_letters(cell) in _ADDRESS_COLUMNS for cell in cells)
    return named and not any(map(_is_address, cells))


def _is_address(cell: str) -> bool:
    return "://" in cell or kind_of(cell.strip(' "\n')) in (IMAGE, TAR, PARQUET)
