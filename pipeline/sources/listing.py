"""The files that an INPUT stands for: one file, a folder at any depth, or a pattern."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

from fsspec.utils import glob_translate

from pipeline import storage
from pipeline.errors import UsageError
from pipeline.retries import Missing

_WILDCARD = re.compile(r"[*?\[]")


def list_files(address: str) -> Iterator[storage.Entry]:
    """Raises at once if there is nothing. A name that exists is never read as a pattern."""
    files = _nonempty(_walk(address)) or _nonempty(_single(address)) or _nonempty(_glob(address))
    if files is None:
        raise UsageError(f"no files at {address}")
    return files


def _walk(folder: str, prefix: str = "") -> Iterator[storage.Entry]:
    if storage.is_local(folder) and storage.stat(folder):
        return
    try:
        yield from storage.walk(folder, prefix)
    except Missing:
        if folder.startswith("s3://"):  # there only a bucket can be missing
            raise


def _single(address: str) -> Iterator[storage.Entry]:
    if entry := storage.stat(address):
        yield entry


def _glob(pattern: str) -> Iterator[storage.Entry]:
    """Files that match, and all that is inside the folders that match."""
    # Folders with brackets in their names may come before the pattern: try the longest first.
    for wildcard in reversed(list(_WILDCARD.finditer(pattern))):
        folder, _, prefix = pattern[: wildcard.start()].rpartition("/")
        if _WILDCARD.search(prefix) or folder.endswith(":/"):
            continue
        if not (files := _nonempty(_walk(folder or "/", prefix))):
            continue
        try:
            rule = glob_translate(pattern[len(folder) + 1 :]).removesuffix(r"\Z")
        except ValueError as error:
            raise UsageError(f"cannot use {pattern}: {error}") from error
        matches = re.compile(rf"{rule}(/|\Z)").match
        yield from (file for file in files if matches(file.address, len(folder) + 1))
        return


def _nonempty(files: Iterator[storage.Entry]) -> Iterator[storage.Entry] | None:
    with suppress(StopIteration):
        return chain([next(files)], files)
    return None
