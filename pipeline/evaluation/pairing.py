"""Lines up a run's rows with a dataset's images and classes."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.datasets import Dataset, Labels, check_labels, open_dataset
from pipeline.errors import UsageError
from pipeline.evaluation.paths import ABSENT, file_name, match_paths
from pipeline.metrics import Predictions
from pipeline.tables import Output

_CORNERS = ("x1", "y1", "x2", "y2")


@dataclass(frozen=True)
class Pairing:
    output: Output
    split: str
    labels: Labels  # the whole split
    dataset: Dataset  # those of its images that the run has
    positions: np.ndarray  # for each of them, its position in `labels`
    rows: pa.Table  # and its row of the images table, with the `part` that holds it
    moved: bool
    unlabelled: int  # images of the run that are not in `dataset`

    def detections(self) -> Iterator[tuple[np.ndarray, pa.Table]]:
        """Each part's boxes on paired images, after the position in `dataset` of each."""
        parts = self.rows["part"].to_numpy()
        for part in np.unique(parts):
            own = np.flatnonzero(parts == part)
            table = self.output.read("detections", self.output.parts[part])
            found = pc.index_in(table["image"], self.rows["image"].take(own))
            paired = table.filter(found.is_valid()) if found.null_count else table
            yield own[found.drop_null().to_numpy()], paired

    def predictions(self) -> Predictions:
        names, parts = self.output.model["labels"], []
        for positions, table in self.detections():
            boxes = np.stack([table[corner].to_numpy() for corner in _CORNERS], 1)
            classes = pc.index_in(table["label"], pa.array(names)).to_numpy() + 1
            parts.append((positions, boxes, table["score"].to_numpy(), classes))
        images, boxes, scores, classes = map(np.concatenate, zip(*parts, strict=True))
        return Predictions(images, boxes, scores, classes, names)


def pair_run(output: Output, dataset: str | os.PathLike[str], split: str | None) -> Pairing:
    """Pair a run with a split: by default the validation one. No image is opened."""
    parts = output.parts  # a wrong OUTPUT is reported before labels are read
    source = open_dataset(dataset)
    split = split or source.default_split("val")
    labels = source.labels(split)
    split = source.find_split(split) or split

    # Spelled as the tables spell a file name that is not UTF-8.
    wanted = [
        a.encode(errors="surrogateescape").decode(errors="backslashreplace") for a in labels.images
    ]
    names, candidates, total = pa.array(map(file_name, wanted), pa.string()), [], 0
    for number, part in enumerate(parts):
        table = output.read("images", part, ["image", "status", "width", "height", "shard"])
        total += len(table)
        own = table.filter(pc.is_in(_file_names(table["image"]), names))
        candidates.append(own.append_column("part", [np.full(len(own), number)]))
    rows = pa.concat_tables(candidates)
    matches = match_paths(wanted, rows["image"].to_pylist(), cache(source.find_split))

    rows = rows.take(pa.array(map(matches.found.get, range(len(labels.images))), pa.int64()))
    title = f"{labels.format} split {split}"
    paired, kept = check_labels(labels, _sizes(rows, labels), matches.causes, title)
    if not paired.images:
        problems = sorted(paired.check.problems, key=lambda problem: problem.cause == ABSENT)
        example = next((f" ({p.file}: {p.cause})" for p in problems), "")
        raise UsageError(
            f"no image of the {title} matches one in {output.folder}{example}; "
            f"the splits are: {', '.join(source.splits)}"
        )
    unlabelled = total - len(kept)
    return Pairing(output, split, labels, paired, kept, rows.take(kept), matches.moved, unlabelled)


def _file_names(addresses: pa.ChunkedArray) -> pa.Array:
    """`file_name` for a column. A regular expression takes several times as long."""
    paths = pc.replace_substring(addresses.combine_chunks(), "#", "/")
    pieces = pc.split_pattern(paths, "/", max_splits=1, reverse=True)
    return pieces.values.take(pc.subtract(pieces.offsets[1:], 1))


def _sizes(rows: pa.Table, labels: Labels) -> np.ndarray:
    """The sizes that the run saw. A failed image has none, but its objects count as missed."""
    sizes = np.stack([rows[side].fill_null(0).to_numpy() for side in ("width", "height")], 1)
    sizes = np.where(sizes > 0, sizes, labels.sizes.astype(int))
    known = (sizes > 0).all(1)
    sizes[~known] = sizes[known].max(0) if known.any() else 4096
    return sizes
