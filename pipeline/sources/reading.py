"""The bytes of images, by their addresses."""

from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import model
from pipeline import storage
from pipeline.retries import Missing, Refused
from pipeline.sources.limits import NOT_A_FILE, too_large, vanished
from pipeline.sources.shards import read_shard


def read_image(address: str, size: int = 0) -> bytes:
    """A loose file. Raises ImageError for the file's own faults, and RunError for the store's."""
    if error := NOT_A_FILE if size < 0 else too_large(size):
        raise model.ImageError(error)
    try:
        return storage.read(address)
    except Missing as refusal:
        raise model.ImageError(vanished(address, size)) from refusal
    except Refused as refusal:
        cause = str(refusal).removeprefix(f"cannot read {address}: ")
        raise model.ImageError(f"the file cannot be read: {cause}") from refusal


def read_images(rows: Iterable[tuple[str, str | None]]) -> dict[str, bytes]:
    """The bytes for each (`image`, `shard`) of the images table that can still be read."""
    by_file = defaultdict(set)
    for image, shard in rows:
        by_file[shard or image].add(image)
    with ThreadPoolExecutor(16) as pool:
        found = pool.map(_read_from, by_file, by_file.values())
        return {image: data for images in found for image, data in images.items()}


def _read_from(file: str, wanted: set[str]) -> dict[str, bytes]:
    if wanted == {file}:
        try:
            return {file: read_image(file)}
        except model.ImageError:
            return {}
    found = {}
    for member in read_shard(storage.Entry(file, 0, ""), skip=_AllBut(wanted)):
        if member.data is not None:
            found[member.address] = member.data
            if len(found) == len(wanted):
                break
    return found


@dataclass
class _AllBut:
    wanted: set[str]

    def __contains__(self, address: object) -> bool:
        return address not in self.wanted
