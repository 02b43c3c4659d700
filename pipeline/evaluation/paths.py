"""Finds a dataset's images in a run, even if they were moved, uploaded or packed in between."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

ABSENT = "not in the run"
AMBIGUOUS = "its name fits several images"


class Matches(NamedTuple):
    found: dict[int, int]  # position in `labelled` -> position in `detected`
    causes: dict[int, str]  # for the rest of `labelled`
    moved: bool  # only the ends of the paths agree


def match_paths(
    labelled: Sequence[str], detected: Sequence[str], split_of: Callable[[str], str | None]
) -> Matches:
    """Match by whole address or else by the longest tails that match anything.

    Every labelled path loses the same number of leading folders, so once `a/1.jpg` has
    matched, `b/1.jpg` cannot settle for `c/1.jpg`. `split_of` says which split a folder names.
    """
    exact = {address: row for row, address in enumerate(detected)}
    options = [[exact[address]] if address in exact else [] for address in labelled]
    if moved := not any(options):
        options = _by_tail(_parts(labelled), _parts(detected), split_of)
    claims = Counter(row for rows in options for row in rows[:2])
    found = {i: rows[0] for i, rows in enumerate(options) if len(rows) == 1 == claims[rows[0]]}
    causes = {i: AMBIGUOUS if rows else ABSENT for i, rows in enumerate(options) if i not in found}
    return Matches(found, causes, moved)


def file_name(address: str) -> str:
    return address.replace("#", "/").rpartition("/")[2]


def _parts(addresses: Sequence[str]) -> list[tuple[str, ...]]:
    return [tuple(address.replace("#", "/").split("/")) for address in addresses]


def _by_tail(
    labelled: list[tuple[str, ...]],
    detected: list[tuple[str, ...]],
    split_of: Callable[[str], str | None],
) -> list[list[int]]:
    def other_split(ours: tuple[str, ...], theirs: tuple[str, ...], shared: int) -> bool:
        """True for `val/1.jpg` and `train/1.jpg`, which only share a name."""
        above = [split_of(path[-shared - 1]) for path in (ours, theirs) if len(path) > shared]
        return len(set(above) - {None}) == 2

    for drop in range(1, max(map(len, labelled), default=0)):
        tails = [path[min(drop, len(path) - 1) :] for path in labelled]
        rows = defaultdict(list)
        for length in set(map(len, tails)):
            for row, path in enumerate(detected):
                if len(path) >= length:
                    rows[path[-length:]].append(row)
        if any(tail in rows for tail in tails):
            return [
                [r for r in rows.get(tail, ())[:8] if not other_split(path, detected[r], len(tail))]
                for path, tail in zip(labelled, tails, strict=True)
            ]
    return [[] for _ in labelled]
