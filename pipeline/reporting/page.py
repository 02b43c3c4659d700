"""The `report` command: gathers the numbers and pictures, and fills the template."""

import base64
import hashlib
import os
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np
import pyarrow as pa

from pipeline import storage
from pipeline.errors import UsageError
from pipeline.evaluation import pair_run, summarize
from pipeline.evaluation.paths import file_name
from pipeline.evaluation.summary import rounded_down
from pipeline.exporting.writing import destination
from pipeline.metrics import Metrics, coco_metrics
from pipeline.reporting import cards
from pipeline.reporting.survey import Survey, survey
from pipeline.tables import Output

_MOST_PICTURES = 1000
_MOST_CURVES = 8
_SIDES = 2 ** np.arange(2, 12.5, 0.5)  # from 4 to 4096 pixels


@dataclass(frozen=True)
class Report:
    file: str
    images: int
    failed: int
    detections: int
    pictures: int
    unreadable: int  # pictures left out because their images have gone or changed

    def __str__(self) -> str:
        gone = f" ({self.unreadable} more could not be read)" if self.unreadable else ""
        return (
            f"Wrote {self.file}: {self.images:,} images, {self.failed:,} failed, "
            f"{self.detections:,} detections, {self.pictures} pictures{gone}"
        )


def report(
    output: str | os.PathLike[str],
    file: str | os.PathLike[str],
    *,
    dataset: str | os.PathLike[str] | None = None,
    split: str | None = None,
    pictures: int = 48,
) -> Report:
    """Write a page about the run in `output`. With a `dataset`, it shows accuracy too."""
    if not 0 <= pictures <= _MOST_PICTURES:
        raise UsageError(f"--pictures must be from 0 to {_MOST_PICTURES}, not {pictures}")
    if split and not dataset:
        raise UsageError("--split goes with --dataset")
    results = Output(output)
    address = destination(results, file, "report.html")
    if not address.lower().endswith((".html", ".htm")):  # a dataset named here would be overwritten
        raise UsageError(f"the report's name must end in .html, not as {address} does")

    found, accuracy = survey(results), {}
    subjects = [cards.gallery(results, found.showable, pictures), [], []]
    if dataset:
        pairing = pair_run(results, dataset, split)
        metrics = coco_metrics(pairing.dataset, pairing.predictions())
        accuracy = {"evaluation": summarize(pairing, metrics), "curves": _curves(metrics)}
        subjects[1:] = cards.mistakes(pairing, metrics) if pictures else ([], [])
    gallery, misses, alarms = rendered = cards.render(*subjects)
    shown = sum(map(len, rendered))
    unreadable = sum(map(len, subjects)) - shown
    # A night with nothing to do says little about where the time goes.
    runs = results.runs(last=30)
    page = _fill(
        output=results,
        found=found,
        run=next((run for run in reversed(runs) if run.get("processed")), None),
        latest=runs[-1] if runs else None,
        gallery=gallery,
        misses=misses,
        alarms=alarms,
        unreadable=unreadable,
        **_distributions(found),
        **accuracy,
    )
    storage.write(address, page.encode())
    return Report(address, found.images, found.failed, found.detections, shown, unreadable)


def _distributions(found: Survey) -> dict[str, Any]:
    """Counts by class, score and size, scaled from the sample to the whole run."""
    scale = found.detections / max(len(found.sample), 1)

    def histogram(column: pa.ChunkedArray, edges: np.ndarray) -> list[tuple[float, float, int]]:
        values = column.to_numpy().clip(edges[0], edges[-1])
        counts = np.histogram(values, edges.astype(values.dtype))[0] * scale
        return list(zip(edges[:-1], edges[1:], counts.round().astype(int).tolist(), strict=True))

    tally = found.sample["label"].value_counts().to_pylist()
    tally.sort(key=lambda entry: (-entry["counts"], entry["values"]))
    return {
        "classes": {entry["values"]: round(entry["counts"] * scale) for entry in tally},
        "scores": histogram(found.sample["score"], np.linspace(0, 1, 21)),
        "sides": histogram(found.sample["side"], _SIDES),
    }


def _curves(metrics: Metrics) -> list[tuple[str | None, str]]:
    """SVG points of precision over recall at IoU 0.5: the commonest classes, then the mean."""
    position = {label: i for i, label in enumerate(metrics.dataset.labels)}
    classes = sorted(metrics.classes, key=lambda c: -c.objects)
    curves: list = [(c.label, metrics.precision[0, :, position[c.label]]) for c in classes]
    mean = [(None, np.mean([curve for _, curve in curves], 0))] if len(curves) > 1 else []
    return [
        (label, " ".join(f"{recall},{100 - 100 * p:.1f}" for recall, p in enumerate(curve)))
        for label, curve in curves[:_MOST_CURVES] + mean
    ]


def _fill(output: Output, **values: Any) -> str:
    script = files(__package__).joinpath("report.js").read_text("utf-8")
    # Golden-angle steps, commonest class first, keep the colours that matter far apart.
    ranked = dict.fromkeys([*values["classes"], *output.model["labels"]])
    colors = {label: i for i, label in enumerate(ranked)}
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,  # names come from users' files
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "commas": lambda number: f"{number:,.0f}",
        "duration": _duration,
        "file_name": file_name,
        "hue": lambda label: round(colors.get(label, len(colors)) * 137.5 + 205) % 360,
        "rounded_down": rounded_down,
    }
    # The page may run this one script and load nothing.
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    template = environment.get_template("report.html")
    return template.render(output=output, script=script, script_digest=digest, **values)


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"
