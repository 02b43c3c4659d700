"""`pack`: loose images into tar shards, which are cheaper to list and to read."""

import io
import os
import re
import tarfile
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import cycle

import pyarrow as pa
import pyarrow.parquet as pq
from tqdm import tqdm

import model
from pipeline import storage
from pipeline.errors import RunError, UsageError
from pipeline.sources import Catalog, Source, read_image
from pipeline.tables.index import Index
from pipeline.tables.lease import Lease
from pipeline.tables.reading import read_parquet
from pipeline.tables.schema import IMAGES, STATE

_SHARD = re.compile(r"shard-(\d{6,})\.tar")
MAX_SHARD_MB = 4096  # a shard is built in memory


@dataclass
class PackSummary:
    dest: str
    packed: int = 0
    skipped: int = 0
    shards: int = 0
    seconds: float = 0.0
    ignored: dict[str, int] = field(default_factory=dict)

    def __str__(self) -> str:
        ignored = "; ".join(f"{count:,} × {reason}" for reason, count in self.ignored.items())
        return (
            f"{self.packed:,} images in {self.shards:,} new shards at {self.dest}, "
            f"{self.skipped:,} skipped (packed earlier), in {self.seconds:.1f} s"
        ) + f"\nIgnored: {ignored}" * bool(ignored)


def pack(
    input: str | os.PathLike[str],
    dest: str | os.PathLike[str],
    *,
    shard_mb: float = 256,
    manifest: bool = False,
) -> PackSummary:
    """Copy the images of `input` that `dest` does not hold yet, byte for byte, into new shards."""
    start, source, folder = time.perf_counter(), storage.canonical(input), storage.canonical(dest)
    if not 0 < shard_mb <= MAX_SHARD_MB:
        raise UsageError(f"--shard-mb must be over 0 and at most {MAX_SHARD_MB}, not {shard_mb}")
    if source == folder:
        raise UsageError(f"{folder} would hold each image twice: choose another DEST")
    catalog = Catalog(source, manifest=manifest, exclude=folder)
    with Lease(folder) as lease:
        packer = _Packer(catalog, folder, lease)
        packer.run(shard_mb * 2**20)
    summary = packer.summary
    summary.ignored, summary.seconds = dict(catalog.ignored), round(time.perf_counter() - start, 2)
    if packer.failures:
        count, first = len(packer.failures), packer.failures[0]
        raise RunError(f"packed {summary.packed:,} images, but not {count:,}, such as {first}")
    if not summary.packed and not summary.skipped:
        raise UsageError(f"no loose images in {source}")
    return summary


class _Packer:
    """Each shard has a list of its sources, written first. The shard itself is the commit."""

    def __init__(self, catalog: Catalog, folder: str, lease: Lease) -> None:
        self._catalog, self._folder, self._lease = catalog, folder, lease
        self.summary, self.failures = PackSummary(folder), list[str]()
        shards = [match for name in storage.names(folder) if (match := _SHARD.fullmatch(name))]
        self._next = max((int(match[1]) + 1 for match in shards), default=0)
        ours = set(storage.names(storage.join(folder, STATE, "packed")))
        lists = (self._list_of(match[0]) for match in shards if f"{match[0]}.list" in ours)
        self._index = Index(read_parquet(address).read() for address in lists)

    def run(self, shard_bytes: float) -> None:
        upload: Future[None] | None = None
        with (
            ThreadPoolExecutor(storage.CONNECTIONS) as readers,
            ThreadPoolExecutor(1) as uploader,
            tqdm(unit=" images", disable=None, leave=False) as bar,
        ):
            # One fills while the other uploads. Fresh memory would cost more than the copying.
            buffers = cycle([io.BytesIO(), io.BytesIO()])
            for files in self._groups(shard_bytes):
                local = storage.is_local(files[0].address)  # there threads only contend
                contents = (map if local else readers.map)(self._read, files)
                archive, packed = self._archive(zip(files, contents, strict=True), next(buffers))
                if upload:
                    upload.result()
                upload = uploader.submit(self._publish, archive, packed) if packed else None
                bar.update(len(files))
            if upload:
                upload.result()

    def _groups(self, shard_bytes: float) -> Iterator[list[Source]]:
        files, size = list[Source](), 0
        for page in self._catalog.pages(self._unpacked):
            for file in page:
                if file.is_shard:
                    self._catalog.ignored["already a shard"] += 1
                    continue
                if files and size + file.size > shard_bytes:
                    yield files
                    files, size = [], 0
                files.append(file)
                size += file.size + 2 * tarfile.BLOCKSIZE
        if files:
            yield files

    def _unpacked(self, files: list[storage.Entry]) -> list[storage.Entry]:
        files, done = self._index.split(files)
        self.summary.skipped += done
        if not self._index.homes([file.address for file in files]):
            return files
        changed = {file for file in files if self._index.homes([file.address])}
        self.failures += [
            f"{f.address}: it changed after it was packed; use a new DEST" for f in changed
        ]
        return [file for file in files if file not in changed]

    def _read(self, file: Source) -> bytes | None:
        try:
            return read_image(file.address, file.size)
        except model.ImageError as error:
            self.failures.append(f"{file.address}: {error}")
            return None

    def _archive(
        self, files: Iterator[tuple[Source, bytes | None]], buffer: io.BytesIO
    ) -> tuple[memoryview, list[Source]]:
        packed = []
        buffer.seek(0)
        with tarfile.open(fileobj=buffer, mode="w", encoding="utf-8", copybufsize=1 << 20) as tar:  # type: ignore[call-overload]
            for file, data in files:
                if data is not None:
                    info = tarfile.TarInfo(_member_name(file.address, self._catalog.address))
                    info.size = len(data)
                    tar.addfile(info, io.BytesIO(data))
                    packed.append(file)
        return buffer.getbuffer()[: buffer.tell()], packed

    def _publish(self, archive: memoryview, files: list[Source]) -> None:
        name, sink = f"shard-{self._next:06}.tar", pa.BufferOutputStream()
        rows = [{"image": file.address, "version": file.version} for file in files]
        pq.write_table(pa.Table.from_pylist(rows, IMAGES), sink)
        self._lease.check()
        storage.write(self._list_of(name), sink.getvalue().to_pybytes())
        with archive:  # its buffer cannot be written to until this view is released
            storage.write(storage.join(self._folder, name), archive)
        self._next += 1
        self.summary.packed += len(files)
        self.summary.shards += 1

    def _list_of(self, shard: str) -> str:
        return storage.join(self._folder, STATE, "packed", f"{shard}.list")


def _member_name(address: str, source: str) -> str:
    """The path below INPUT, or below the folder that holds a pattern or a manifest."""
    for folder in (source, re.split(r"[*?\[]", source)[0].rpartition("/")[0]):
        if address.startswith(f"{folder}/"):
            return address[len(folder) + 1 :].lstrip("/")
    return address.partition("://")[2] or address.lstrip("/")
