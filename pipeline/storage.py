"""Local paths and fsspec URIs behind one set of functions. Names are never read as patterns."""

import io
import os
import stat as modes
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

from pipeline.errors import UsageError
from pipeline.retries import Missing, Refused, retried

CONNECTIONS = 64


class Entry(NamedTuple):
    address: str
    size: int  # -1 for what cannot be read as a file, such as a dangling link or a pipe
    version: str  # the ETag, or size and time


def is_local(address: str) -> bool:
    return "://" not in address


def canonical(path: str | os.PathLike[str]) -> str:
    """The one spelling of a place: an absolute path through no linked folder, or a URI."""
    text = os.fspath(path).removeprefix("file://")
    if not text:
        raise UsageError("a path is empty")
    if not is_local(text):
        protocol, _, rest = text.partition("://")
        return f"{'s3' if protocol.lower() in ('s3', 's3a') else protocol}://{rest.rstrip('/')}"
    local = Path(text).expanduser().absolute()
    # A linked file keeps its own name, which says what it is.
    return str(local.resolve() if os.path.isdir(local) else _resolved(local.parent) / local.name)  # noqa: PTH112


_resolved = lru_cache(maxsize=1)(Path.resolve)  # manifests name one folder many times over


def join(folder: str, *names: str) -> str:
    return "/".join((folder.rstrip("/"), *names))


def filesystem(address: str) -> tuple[Any, str]:
    """The fsspec file system that holds `address`, and the path to give it."""
    fs = _connect("file" if is_local(address) else address.partition("://")[0])
    return fs, fs._strip_protocol(address)


@cache
def _connect(protocol: str) -> Any:
    import fsspec

    try:
        if protocol != "s3":
            return fsspec.filesystem(protocol, use_listings_cache=False)
        config = {"max_pool_connections": CONNECTIONS, "retries": {"total_max_attempts": 1}}
        config |= fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        # With more concurrency, s3fs asks for an object's size before each read.
        fs = fsspec.filesystem(
            "s3", use_listings_cache=False, max_concurrency=1, config_kwargs=config
        )
    except (ValueError, ImportError) as error:
        raise UsageError(f"cannot use {protocol}:// addresses: {error}") from error
    fs.retries = 1  # `retried` is the only loop, so that its patience holds
    return fs


@retried("read")
def read(address: str, start: int | None = None, end: int | None = None) -> bytes:
    """A whole file, or its bytes from `start` up to `end`."""
    if not is_local(address):
        fs, path = filesystem(address)
        return fs.cat_file(path, start=start, end=end)
    with io.FileIO(address) as file:
        file.seek(start or 0)
        return file.read(-1 if end is None else end - file.tell())


@retried("write")
def write(address: str, data: bytes | memoryview, *, exclusive: bool = False) -> None:
    """Publish a file whole or not at all. With `exclusive`, raise FileExistsError if it exists."""
    if not is_local(address):
        fs, path = filesystem(address)
        fs.pipe_file(path, bytes(data), mode="create" if exclusive else "overwrite")
        return
    target = Path(address)
    with suppress(FileExistsError):  # a file in the way: opening says so better
        target.parent.mkdir(parents=True, exist_ok=True)
    aside = target.with_name(f".{target.name}.{uuid4().hex[:8]}.tmp")
    try:
        with aside.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if exclusive:
            target.touch(exist_ok=False)  # empty for a moment, as not every disk has hard links
        aside.replace(target)
    finally:
        aside.unlink(missing_ok=True)


@retried("delete")
def delete(address: str) -> None:
    """Remove one file, if it is there."""
    fs, path = filesystem(address)
    with suppress(FileNotFoundError):
        fs.rm_file(path)


def stat(address: str) -> Entry | None:
    """The file at `address`, or None for a folder or nothing."""
    try:
        return _stat(address)
    except Refused:
        if not is_local(address):
            read(address, 0, 1)  # the answer to a HEAD cannot say that the credentials are bad
        raise


@retried("read")
def _stat(address: str) -> Entry | None:
    with suppress(FileNotFoundError, NotADirectoryError):
        if is_local(address):
            status = Path(address).stat()
            return None if modes.S_ISDIR(status.st_mode) else _local_entry(address, status)
        fs, path = filesystem(address)
        if (info := fs.info(path))["type"] == "file":
            return _remote_entry(address, info)
    return None


@retried("list")
def names(folder: str) -> list[str]:
    """The sorted names of the files and folders right inside `folder`.

    The folder need not exist, but its bucket must.
    """
    fs, path = filesystem(folder)
    with suppress(FileNotFoundError, NotADirectoryError):
        if is_local(folder):
            return sorted(child.name for child in Path(folder).iterdir())
        children = {child.rstrip("/") for child in fs.ls(path, detail=False)} - {path}
        return sorted(child.rpartition("/")[2] for child in children)
    if folder.startswith("s3://"):
        next(_walk_s3(folder, ""), None)  # fails without the bucket, which a write might create
    return []


def walk(folder: str, prefix: str = "") -> Iterator[Entry]:
    """Every file at any depth, in no set order, as the listing arrives.

    Only those children of `folder` whose names start with `prefix` are visited.
    """
    if is_local(folder):
        return _walk_disk(folder, prefix, frozenset())
    if folder.startswith("s3://"):
        return _walk_s3(folder, prefix)
    fs, path = filesystem(folder)
    found = retried("list")(lambda _: fs.find(path, detail=True))(folder)
    inside = ((name.removeprefix(path).lstrip("/"), info) for name, info in found.items())
    return (_remote_entry(join(folder, n), info) for n, info in inside if n.startswith(prefix))


_status = retried("read")(os.stat)


def _walk_disk(folder: str, prefix: str, parents: frozenset[str]) -> Iterator[Entry]:
    if (real := os.path.realpath(folder)) in parents:
        return  # a link back to a folder that is being walked
    with retried("list")(os.scandir)(folder) as children:
        for child in children:
            if not child.name.startswith(prefix):
                continue
            try:
                status = _status(child.path)
                if modes.S_ISDIR(status.st_mode):
                    yield from _walk_disk(child.path, "", parents | {real})
                else:
                    yield _local_entry(child.path, status)
            except Refused:
                yield Entry(child.path, -1, "")


def _walk_s3(folder: str, prefix: str) -> Iterator[Entry]:
    # s3fs's own `find` returns nothing until it has everything.
    fs, path = filesystem(folder)
    bucket, _, key = path.partition("/")
    request = {"Bucket": bucket, "Prefix": f"{key}/{prefix}" if key else prefix, **fs.req_kw}
    while True:
        page = retried("list")(lambda _: fs.call_s3("list_objects_v2", **request))(folder)
        for item in page.get("Contents", ()):
            if not item["Key"].endswith("/"):  # consoles make folders as empty keys
                yield Entry(f"s3://{bucket}/{item['Key']}", item["Size"], item["ETag"].strip('"'))
        if not page.get("IsTruncated"):
            return
        request["ContinuationToken"] = page["NextContinuationToken"]


def _local_entry(address: str, status: os.stat_result) -> Entry:
    if not modes.S_ISREG(status.st_mode):
        return Entry(address, -1, "")
    return Entry(address, status.st_size, f"{status.st_size}-{status.st_mtime_ns}")


def _remote_entry(address: str, info: dict[str, Any]) -> Entry:
    etag = info.get("ETag") or info.get("etag")
    time = next((info[key] for key in ("mtime", "LastModified", "created") if key in info), "")
    return Entry(address, info["size"], etag.strip('"') if etag else f"{info['size']}-{time}")


def open_file(address: str, buffer_size: int = 1 << 16) -> io.BufferedReader:
    """A seekable stream. A remote one asks for `buffer_size` bytes or more at a time."""
    if is_local(address):
        return retried("read")(lambda path: Path(path).open("rb"))(address)
    return io.BufferedReader(_Ranges(address), buffer_size)


class _Ranges(io.RawIOBase):
    """Each read is a request of its own, so a dropped connection costs one retry."""

    def __init__(self, address: str) -> None:
        if (entry := stat(address)) is None:
            raise Missing(f"cannot read {address}: no such file")
        self.entry, self.position = entry, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.entry.size)[whence]
        return self.position

    def readinto(self, buffer: Any) -> int:
        end = min(self.position + len(buffer), self.entry.size)
        data = read(self.entry.address, self.position, end) if self.position < end else b""
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)

    def readall(self) -> bytes:
        return self.read(max(self.entry.size - self.position, 0)) or b""
