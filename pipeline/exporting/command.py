"""The `export` command: checks the call and picks the writer."""

import os
from dataclasses import dataclass

from pipeline import storage
from pipeline.datasets import files
from pipeline.errors import UsageError
from pipeline.evaluation import pair_run
from pipeline.exporting import coco, spreadsheet, yolo
from pipeline.exporting.writing import destination
from pipeline.tables import Output

_SUFFIXES = {"coco": ".json", "csv": ".csv", "yolo": None}


@dataclass(frozen=True)
class Export:
    dest: str
    format: str
    detections: int
    notes: list[str]

    def __str__(self) -> str:
        written = f"Wrote {self.detections:,} detections to {self.dest} ({self.format})"
        return "\n".join([written, *self.notes])


def export(
    output: str | os.PathLike[str],
    dest: str | os.PathLike[str],
    *,
    format: str | None = None,
    min_score: float = 0.0,
    dataset: str | os.PathLike[str] | None = None,
    split: str | None = None,
    images: bool = True,
) -> Export:
    """Write the boxes of `output` that score at least `min_score` as coco, yolo or csv."""
    by_suffix = {suffix: name for name, suffix in _SUFFIXES.items()}
    format = format or by_suffix.get(files.suffix(os.fspath(dest)))
    if format not in _SUFFIXES:
        raise UsageError("choose a --format: coco, yolo or csv")
    if not 0 <= min_score <= 1:
        raise UsageError(f"--min-score must be from 0 to 1, not {min_score}")
    if (dataset and format != "coco") or (split and not dataset):
        raise UsageError("--dataset goes with --format coco, and --split with --dataset")

    results, suffix = Output(output), _SUFFIXES[format]
    address = destination(results, dest, suffix and f"detections{suffix}")
    if format == "csv":
        count, notes = spreadsheet.write(results, address, min_score)
    elif format == "yolo":
        count, notes = yolo.write(results, address, min_score, copy_images=images)
    elif not dataset:
        count, notes = coco.write(results, address, min_score)
    elif address == storage.canonical(dataset):
        raise UsageError(f"{address} holds the labels; write the results elsewhere")
    else:
        count, notes = coco.write_paired(pair_run(results, dataset, split), address, min_score)
    for run in results.runs(last=1):
        if run["status"] != "finished":
            notes.append(f"The latest run is marked {run['status']!r}, so images may be missing.")
    return Export(address, format, count, notes)
