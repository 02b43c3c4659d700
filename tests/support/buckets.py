"""Small inputs for the trivial detector, and the tables as a plain glob sees them."""

import io
import re
import tarfile

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from pipeline import storage


def photo(number, kind="PNG", width=None):
    """The trivial detector finds `number % 4` boxes in it, with scores that tell it from others."""
    colour = (number % 256, number // 256 % 256, 99)
    file = io.BytesIO()
    Image.new("RGB", (width or 20 + number % 4, 20 + number % 3 * 10), colour).save(file, kind)
    return file.getvalue()


def photos(numbers, name="{}.png"):
    return {name.format(number): photo(number) for number in numbers}


def tar_of(members, mode="w"):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode=mode) as tar:
        for name, data in members.items() if isinstance(members, dict) else members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return file.getvalue()


def parquet_of(**columns):
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file, row_group_size=20)
    return file.getvalue()


def query(output, sql, filesystem=None):
    """Run `sql` with the views `images` and `detections` over the two globs."""
    with duckdb.connect() as database:
        if not storage.is_local(str(output)):
            database.register_filesystem(filesystem or storage.filesystem(output)[0])
        for table in ("images", "detections"):
            if table in sql:
                database.sql(f"create view {table} as from '{output}/{table}/*.parquet'")
        return database.sql(sql).fetchall()


def contents(output, filesystem=None):
    """Both tables, in order. A shard's count goes on all its rows, as any of them may state it."""
    count = "max(shard_rows) over (partition by shard, version) as shard_rows"
    selections = (f"* replace ({count}) from images", "* from detections")
    return [query(output, f"select {rows} order by all", filesystem) for rows in selections]


def duplicates(output, filesystem=None):
    """Rows that a glob shows twice. The trivial detector gives an image one box per label."""
    found = []
    for table, key in (("images", "image"), ("detections", "image, label")):
        sql = f"select {key} from {table} group by all having count(*) > 1"
        try:
            found += query(output, sql, filesystem)
        except duckdb.Error as error:
            # A table may be empty yet, and a file may be merged away between glob and read.
            if not re.search("No files found|FileNotFoundError|FileExpired", str(error)):
                raise
    return found
