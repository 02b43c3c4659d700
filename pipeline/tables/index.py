"""What earlier runs finished, in 20 bytes an image."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline import storage

COLUMNS = ["image", "version", "status", "shard", "shard_rows", "num_detections"]


@dataclass
class _Shard:
    """The rows of one version of a shard."""

    rows: int = 0
    failed: int = 0
    needed: int = 0  # unknown until its last row is in


class Index:
    """Built from the images table, a part at a time. A part is known by its position.

    A loose file counts as done only if the hashes of both its address and its version are
    found. The hashes are Python's own, which is fine as they never leave the process.
    """

    def __init__(self, parts: Iterable[pa.Table], *, retry_failed: bool = False) -> None:
        self._retry_failed = retry_failed
        self._shards: dict[tuple[str, str], _Shard] = defaultdict(_Shard)
        self._shard_homes: dict[str, set[int]] = defaultdict(set)
        addresses, versions = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        for position, rows in enumerate(parts):
            if rows["shard"].null_count < len(rows):
                self._add_shards(rows.filter(rows["shard"].is_valid()), position)
                rows = rows.filter(rows["shard"].is_null())
            addresses.append(_hashes(rows["image"].to_numpy()))
            versions.append(_hashes(rows["version"].to_numpy()))
            if retry_failed:
                versions[-1] += pc.equal(rows["status"], "failed").to_numpy()  # so it differs
        homes = np.arange(-1, len(addresses) - 1, dtype=np.int32).repeat(list(map(len, addresses)))
        self._addresses = _drain(addresses)
        order = self._addresses.argsort()
        self._addresses = self._addresses[order]
        self._homes = homes[order]
        self._versions = _drain(versions)[order]

    def _add_shards(self, rows: pa.Table, position: int) -> None:
        rows = rows.append_column("failed", pc.equal(rows["status"], "failed"))
        sums = [([], "count_all"), ("failed", "sum"), ("shard_rows", "max")]
        for row in (
            rows.group_by(["shard", "version"], use_threads=False).aggregate(sums).to_pylist()
        ):
            shard = self._shards[row["shard"], row["version"]]
            shard.rows += row["count_all"]
            shard.failed += row["failed_sum"]
            shard.needed = max(shard.needed, row["shard_rows_max"] or 0)
            self._shard_homes[row["shard"]].add(position)

    def split(self, files: Sequence[storage.Entry]) -> tuple[list[storage.Entry], int]:
        """The files that are new, changed or unfinished, and how many images the others hold."""
        if not files:
            return [], 0
        addresses, sizes, versions = zip(*files, strict=True)
        stamps, gone = _hashes(versions), np.array(sizes) < 0  # a deleted file's rows stay
        done = np.zeros(len(files), np.int64)
        for found, at in self._matches(addresses):
            done[found] |= gone[found] | (self._versions[at] == stamps[found])
        if self._shards:
            for i in np.flatnonzero(done == 0).tolist():
                shard = self._shards.get((addresses[i], versions[i]))
                if (
                    shard
                    and shard.rows == shard.needed
                    and not (self._retry_failed and shard.failed)
                ):
                    done[i] = shard.rows
                elif gone[i] and addresses[i] in self._shard_homes:
                    done[i] = 1
        return [files[i] for i in np.flatnonzero(done == 0).tolist()], int(done.sum())

    def homes(self, files: Collection[str]) -> set[int]:
        """The parts that may hold rows of these loose files or shards."""
        homes = {home for _, at in self._matches(files) for home in self._homes[at].tolist()}
        return homes.union(*(self._shard_homes[f] for f in self._shard_homes.keys() & files))

    def has_rows(self, shard: str, version: str) -> bool:
        return (shard, version) in self._shards

    def _matches(self, addresses: Collection[str]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Which addresses are found and where; again for as long as equal hashes follow."""
        keys = _hashes(addresses)
        which = keys.argsort()  # searching in order stays in the cache
        at = self._addresses.searchsorted(keys[which])
        while len(which) and len(self._addresses):
            inside = at < len(self._addresses)
            found = inside & (self._addresses.take(at, mode="clip") == keys[which])
            which, at = which[found], at[found]
            yield which, at
            at = at + 1


def _hashes(texts: Collection[str]) -> np.ndarray:
    return np.fromiter(map(hash, texts), np.int64, len(texts))


def _drain(pieces: list[np.ndarray]) -> np.ndarray:
    whole = np.concatenate(pieces)
    pieces.clear()
    return whole
