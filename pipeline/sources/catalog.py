"""Sorts the files of an INPUT into images, shards, and what is ignored."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain, compress, islice
from typing import NamedTuple

import numpy as np

from pipeline import storage
from pipeline.errors import UsageError
from pipeline.retries import Refused
from pipeline.sources.kinds import (
    IMAGE,
    NOT_AN_IMAGE,
    PARQUET,
    TAR,
    UNKNOWN,
    kind_of,
    looks_like_image,
)
from pipeline.sources.listing import list_files
from pipeline.sources.manifest import read_manifest
from pipeline.sources.shards import holds_images
from pipeline.tables.schema import STATE

PAGE = 1000  # files, as S3 lists them
_WANTED = {IMAGE, TAR, PARQUET, UNKNOWN}


class Source(NamedTuple):
    address: str
    size: int
    version: str
    is_shard: bool


class Catalog:
    """Iterates once, as the listing arrives. An input that cannot be read raises at once."""

    def __init__(self, address: str, *, manifest: bool = False, exclude: str | None = None) -> None:
        self.address, self._manifest = address, manifest
        self.ignored: Counter[str] = Counter()
        self._excluded = (f"{exclude}/",) if exclude and not _inside(address, exclude) else ()
        self._seen = _Seen()
        files = list_files(address)
        if manifest:
            files = chain.from_iterable(read_manifest(file.address) for file in files)
        first = list(islice(files, 8))
        _check_readable([file for file in first if file.size > 0])
        self._files = chain(first, files)

    def pages(
        self, unfinished: Callable[[list[storage.Entry]], Sequence[storage.Entry]] = list
    ) -> Iterator[list[Source]]:
        """Only the files that `unfinished` returns are opened to see what they are."""
        with ThreadPoolExecutor(storage.CONNECTIONS // 2) as pool:
            while page := list(islice(self._files, PAGE)):
                files = [file for file in page if self._wanted(file.address)]
                if self._manifest:
                    fresh = self._seen.add([file.address for file in files])
                    self.ignored += {"listed twice": len(files) - int(fresh.sum())}
                    files = list(compress(files, fresh))
                    versioned = all(file.version for file in files)
                    files = files if versioned else list(pool.map(_with_version, files))
                files = list(unfinished([f if f.address.isascii() else _spelt(f) for f in files]))
                kinds = [kind_of(file.address) for file in files]
                if UNKNOWN in kinds or PARQUET in kinds:
                    kinds = list(pool.map(_look_inside, files, kinds))
                self.ignored.update(kind for kind in kinds if kind not in _WANTED)
                pairs = zip(files, kinds, strict=True)
                yield [Source(*file, kind != IMAGE) for file, kind in pairs if kind in _WANTED]

    def _wanted(self, address: str) -> bool:
        if f"/{STATE}/" in address:  # our own bookkeeping, such as that of `pack`
            return False
        if address.startswith(self._excluded):
            self.ignored["inside the output"] += 1
        elif (kind := kind_of(address)) not in _WANTED:
            self.ignored[kind] += 1
        else:
            return True
        return False


class _Seen:
    """A set of strings in 16 bytes each: sorted runs of 128-bit hashes, merged as they pile up."""

    def __init__(self) -> None:
        self._runs: list[np.ndarray] = []

    def add(self, texts: list[str]) -> np.ndarray:
        """Which of `texts` come for the first time."""
        halves = np.array([(hash(text), hash(text + "/")) for text in texts], np.int64)
        run, first = np.unique(halves.reshape(-1).view("S16"), return_index=True)
        for old in self._runs:
            new = old.take(old.searchsorted(run), mode="clip") != run
            run, first = run[new], first[new]
        while self._runs and len(self._runs[-1]) <= len(run):
            run = np.sort(np.concatenate([self._runs.pop(), run]), kind="stable")
        self._runs += [run] if len(run) else []
        return np.isin(np.arange(len(texts)), first)


def _inside(address: str, folder: str) -> bool:
    return f"{address}/".startswith(f"{folder}/")


def _check_readable(files: list[storage.Entry]) -> None:
    """Catch a role that may list but not read, before it fills the tables with failures."""
    refusal = None
    for file in files:
        try:
            storage.read(file.address, 0, 1)
            return
        except Refused as error:
            refusal = error
    if refusal and not isinstance(refusal, FileNotFoundError):
        raise UsageError(str(refusal))


def _with_version(file: storage.Entry) -> storage.Entry:
    with suppress(Refused):
        return file if file.version else storage.stat(file.address) or file
    return file


def _spelt(file: storage.Entry) -> storage.Entry:
    """Parquet cannot hold a name that is not UTF-8, so such a file fails under an escaped one."""
    address = file.address.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return file if address == file.address else storage.Entry(address, -1, "")


def _look_inside(file: storage.Entry, kind: str) -> str:
    if kind not in (UNKNOWN, PARQUET):
        return kind
    if file.size < 0:
        return _unreadable(kind)
    try:
        with storage.open_file(file.address) as stream:
            if kind == PARQUET:
                return PARQUET if holds_images(stream) else "Parquet without images"
            return IMAGE if looks_like_image(stream) else NOT_AN_IMAGE
    except Refused:
        return _unreadable(kind)


def _unreadable(kind: str) -> str:
    return PARQUET if kind == PARQUET else "unreadable"
