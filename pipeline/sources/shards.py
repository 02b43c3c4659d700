"""Streams the images out of tar and Parquet shards. The same shard gives the same order."""

import bz2
import gzip
import lzma
import tarfile
import zlib
from collections import Counter
from collections.abc import Callable, Container, Iterator
from typing import IO, Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline import storage
from pipeline.retries import Refused
from pipeline.sources.kinds import IMAGE, NOT_AN_IMAGE, PARQUET, UNKNOWN, kind_of, looks_like_image
from pipeline.sources.limits import too_large, vanished

READ_AHEAD = 8 << 20
_UNPACKERS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7z": lzma.open,
}
_IMAGE_COLUMNS = ("image", "img", "image_bytes", "jpg", "jpeg", "png", "webp")
_DAMAGE = (tarfile.TarError, pa.ArrowException, EOFError, OSError, zlib.error, lzma.LZMAError)


class Member(NamedTuple):
    address: str
    size: int = 0
    data: bytes | None = None  # None if it failed, or if it was to be skipped
    error: str | None = None


def read_shard(
    shard: storage.Entry, *, skip: Container[str] = (), ignored: Counter[str] | None = None
) -> Iterator[Member]:
    """Each image in turn. If the shard itself is at fault, it comes last, with the error."""
    read = _read_parquet if kind_of(shard.address) == PARQUET else _read_tar
    count, error = 0, None
    try:
        now = storage.stat(shard.address)
        if now is None or now.size < 0:
            error = vanished(shard.address, shard.size)
        elif shard.version and now.version != shard.version:
            error = "the shard changed after it was listed"
        else:
            with storage.open_file(shard.address, READ_AHEAD) as file:
                for member in read(
                    file, shard.address, skip, Counter() if ignored is None else ignored
                ):
                    count += 1
                    yield member
    except Refused as refusal:
        error = f"the file cannot be read: {refusal}"
    except _DAMAGE as damage:
        if isinstance(damage, MemoryError) or getattr(damage, "errno", None):
            raise  # the machine's fault, not the shard's
        error = f"the shard is cut short or damaged: {damage} (after {count} images)"
    if error or not count:
        yield Member(shard.address, error=error or "the shard holds no images")


class _Header(tarfile.TarInfo):
    """tarfile takes a missing or damaged header for the end of the archive. This raises."""

    @classmethod
    def fromtarfile(cls, tar: Any) -> Any:
        ended, tar.ended = getattr(tar, "ended", False), False
        try:
            return super().fromtarfile(tar)
        except tarfile.HeaderError as error:
            tar.ended = str(error) == "end of file header"
            if tar.ended or (ended and str(error) == "empty header"):
                raise
            raise EOFError(str(error).replace("empty header", "no end marker")) from error


def _read_tar(
    file: Any, shard: str, skip: Container[str], ignored: Counter[str]
) -> Iterator[Member]:
    unpack = _UNPACKERS.get(file.peek(3)[:3])
    names: Counter[str] = Counter()
    with tarfile.open(
        fileobj=unpack(file) if unpack else file,
        mode="r:",
        tarinfo=_Header,
        ignore_zeros=True,  # archives joined with `cat`
        encoding="utf-8",
        errors="backslashreplace",
    ) as tar:
        while info := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]
            if info.isdir():
                continue
            kind = kind_of(info.name) if info.isfile() else "link in a shard"
            data = None
            if kind == UNKNOWN:
                data = None if too_large(info.size) else _extract(tar, info)
                kind = IMAGE if data and looks_like_image(data) else NOT_AN_IMAGE
            if kind != IMAGE:
                ignored[kind if " " in kind else "shard in a shard"] += 1
                continue
            name = info.name.removeprefix("./")
            names[name] += 1  # a tar may hold one name many times
            address = f"{shard}#{name}" + (f"#{names[name]}" if names[name] > 1 else "")
            if address in skip:
                yield Member(address, info.size)
            elif error := too_large(info.size):
                yield Member(address, error=error)
            else:
                yield Member(address, info.size, data or _extract(tar, info))


def _extract(tar: Any, info: tarfile.TarInfo) -> bytes:
    return tar.extractfile(info).read()


def holds_images(file: IO[bytes]) -> bool:
    """Whether a Parquet file is a shard. A damaged one counts, so that it gets a failed row."""
    try:
        return bool(_image_columns(_open_parquet(file)))
    except _DAMAGE:
        return True


def _read_parquet(
    file: IO[bytes], shard: str, skip: Container[str], ignored: Counter[str]
) -> Iterator[Member]:
    parquet = _open_parquet(file)
    columns = _image_columns(parquet)
    ignored.update({f"image in column {name}": parquet.metadata.num_rows for name in columns[1:]})
    for row, data in enumerate(_values(parquet, columns[0]) if columns else ()):
        address = f"{shard}#{row}"
        if address in skip:
            yield Member(address, len(data or b""))
        elif data is None:
            yield Member(address, error="the row holds no image bytes")
        else:
            yield Member(address, len(data), data)


def _open_parquet(file: IO[bytes]) -> pq.ParquetFile:
    # Unbuffered, a whole row group would be held.
    return pq.ParquetFile(file, buffer_size=READ_AHEAD, pre_buffer=False)


def _image_columns(parquet: pq.ParquetFile) -> list[str]:
    """Binary columns, bare or in Hugging Face's struct with `bytes`; the likeliest first."""
    named, others = [], []
    for leaf in parquet.schema:
        name = leaf.path.removesuffix(".bytes")
        binary = leaf.physical_type == "BYTE_ARRAY" and leaf.logical_type.type == "NONE"
        if not binary or name not in parquet.schema_arrow.names:
            continue
        if name.lower() in _IMAGE_COLUMNS:
            named.append(name)
        elif name != leaf.path or any(
            data and looks_like_image(data)
            for _, data in zip(range(16), _values(parquet, name), strict=False)
        ):
            others.append(name)
    return named + others


def _values(parquet: pq.ParquetFile, column: str) -> Iterator[bytes | None]:
    for batch in parquet.iter_batches(16, columns=[column], use_threads=False):
        for value in batch.column(0).to_pylist():
            yield value["bytes"] if isinstance(value, dict) else value
