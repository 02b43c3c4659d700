"""Finding and reading the many small files of a dataset."""

import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import TypeVar

from model import IMAGE_SUFFIXES
from pipeline import storage
from pipeline.datasets.labels import SPLIT_NAMES
from pipeline.errors import UsageError
from pipeline.retries import Refused

Result = TypeVar("Result")


def parent(address: str) -> str:
    return address.rpartition("/")[0] or "/"


def name(address: str) -> str:
    return address.rpartition("/")[2]


def stem(address: str) -> str:
    return name(address).rpartition(".")[0] or name(address)


def suffix(address: str) -> str:
    start, dot, end = name(address).rpartition(".")
    return dot + end.lower() if start else ""


def is_image(address: str) -> bool:
    return suffix(address) in IMAGE_SUFFIXES


def files_under(folder: str) -> list[str]:
    """Sorted addresses at any depth, without hidden files and folders."""
    addresses = (entry.address for entry in storage.walk(folder))
    return sorted(a for a in addresses if "/." not in a[len(folder) :])


def split_folder(root: str, address: str) -> str | None:
    """The first folder between `root` and `address` that is named like a split."""
    return _first_split(address[len(root) :].rpartition("/")[0])


@lru_cache(1024)
def _first_split(folders: str) -> str | None:
    usual = [name for names in SPLIT_NAMES.values() for name in names]
    return next((f for f in folders.split("/") if f.lower().rstrip("0123456789_-") in usual), None)


def for_each(read: Callable[[str], Result], addresses: Sequence[str]) -> list[Result]:
    """Many at a time from a bucket. On a disk, threads would only queue for the interpreter."""
    if not addresses or storage.is_local(addresses[0]):
        return [read(address) for address in addresses]
    with ThreadPoolExecutor(storage.CONNECTIONS) as pool:
        return list(pool.map(read, addresses))


def read_start(address: str, length: int | None) -> bytes:
    try:
        return storage.read(address, 0, length)
    except Refused:  # S3 refuses every range of an empty object
        return storage.read(address)


def read_text(address: str) -> str:
    data = storage.read(address)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise UsageError(f"{address} is not Unicode text; save it as UTF-8 ({error})") from None


def read_lines(address: str) -> list[str]:
    return [line.strip() for line in read_text(address).splitlines() if line.strip()]


def locate(
    paths: Sequence[str],
    folders: Sequence[str],
    exists: Callable[[str], object] = storage.stat,
    keep: int = 1,
) -> list[str]:
    """Addresses of paths that a label file wrote, perhaps on another machine.

    Each of `folders` is tried with the whole paths, then with ever shorter tails of at least
    `keep` parts. The first way that finds one of a few sampled paths is used for them all.
    """

    def place(path: str, folder: str, drop: int) -> str:
        if not drop and (path.startswith("/") or "://" in path):
            return path
        if not drop and "/." not in f"/{path}":
            return f"{folder}/{path}"
        parts = [part for part in path.split("/") if part not in ("", ".")]
        for part in parts[max(0, min(drop, len(parts) - keep)) :]:
            folder = parent(folder) if part == ".." else storage.join(folder, part)
        return folder

    paths = [path.replace("\\", "/").rstrip("/") for path in paths]
    sample = paths[:: len(paths) // 6 + 1]
    depth = max((path.count("/") for path in sample), default=0)
    for drop in range(depth + 1):
        for folder in dict.fromkeys(folders):
            if any(exists(place(path, folder, drop)) for path in sample):
                return [place(path, folder, drop) for path in paths]
    return [place(path, folders[0], 0) for path in paths]
