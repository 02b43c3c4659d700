"""The `evaluate` command: metrics, and an account of what could not be matched."""

import math
import os
from collections import defaultdict
from dataclasses import dataclass

import pyarrow.compute as pc

from pipeline.evaluation.pairing import Pairing, pair_run
from pipeline.metrics import ClassMetrics, Metrics, coco_metrics, match_names
from pipeline.tables import Output

_USUAL_THRESHOLD = 0.05  # what published AP figures use
_EXAMPLES = 3


@dataclass(frozen=True)
class Evaluation:
    ap: float
    ap50: float
    stats: dict[str, float]  # pycocotools' twelve; -1 where no object is of that size
    classes: list[ClassMetrics]
    split: str
    images: int  # scored, the failed ones too
    failed_images: list[str]  # their objects count as missed
    unmatched_images: dict[str, str]  # labelled but not scored, with the cause
    unlabelled_images: int  # in the run but not scored
    classes_not_in_model: list[str]  # they score 0
    classes_not_in_dataset: list[str]  # their detections are not scored
    notes: list[str]  # all of the above that needs saying, in words

    @property
    def coverage(self) -> str:
        labelled = self.images + len(self.unmatched_images)
        share = f"only {self.images:,} of the" if self.unmatched_images else "the"
        return f"{share} {labelled:,} images of split {self.split}"

    def __str__(self) -> str:
        cells = [f"{name:<9} {_number(value):>5}" for name, value in self.stats.items()]
        width = max((len(c.label) for c in self.classes), default=0) + 5
        columns = ("objects", "AP", "AP50", "threshold", "F1", "precision", "recall")
        lines = [
            f"AP {self.ap:.3f}, AP50 {self.ap50:.3f} on {self.coverage}\n",
            *("    ".join(cells[row::3]) for row in range(3)),
            "\n" + "class".ljust(width) + "".join(f"{name:>10}" for name in columns),
        ]
        for c in self.classes:
            values = map(
                _number, (c.ap, c.ap50, rounded_down(c.threshold), c.f1, c.precision, c.recall)
            )
            lines.append(
                f"{c.label:<{width}}{c.objects:>10,}" + "".join(f"{v:>10}" for v in values)
            )
        return "\n".join([*lines, *([""] if self.notes else []), *self.notes])


def evaluate(
    output: str | os.PathLike[str], dataset: str | os.PathLike[str], *, split: str | None = None
) -> Evaluation:
    """COCO metrics of the run in `output` on a split of `dataset`, by default validation."""
    pairing = pair_run(Output(output), dataset, split)
    return summarize(pairing, coco_metrics(pairing.dataset, pairing.predictions()))


def summarize(pairing: Pairing, metrics: Metrics) -> Evaluation:
    dataset, rows, model = pairing.dataset, pairing.rows, pairing.output.model
    positions = match_names(model["labels"], dataset.labels)
    matched = {dataset.labels[position - 1] for position in positions if position}
    not_in_model = [c.label for c in metrics.classes if c.label not in matched]
    not_in_dataset = [name for name, p in zip(model["labels"], positions, strict=True) if not p]
    failed = rows.filter(pc.field("status") != "ok")["image"].to_pylist()

    repaired = dataset.scored is dataset.boxes
    unmatched, troubles = {}, defaultdict(list)
    for problem in dataset.check.problems:
        if problem.kind == "images left out":
            unmatched[problem.file] = problem.cause
            cause = "another shape" if problem.cause.startswith("labelled at") else problem.cause
            troubles[f"Labelled images not scored ({cause})"].append(problem.file)
        elif problem.kind == "images rescaled" or (repaired and problem.kind.startswith("boxes")):
            troubles[f"Label files with {problem.kind}"].append(problem.file)
    troubles["Images that failed in the run, whose objects count as missed"] = failed
    troubles["Classes that the model lacks, which score 0"] = not_in_model
    troubles["Classes that the dataset lacks, which are not scored"] = not_in_dataset
    notes = [f"{what}: {_some(names)}" for what, names in troubles.items() if names]
    if pairing.unlabelled:
        notes.append(f"Other images in the run, not scored: {pairing.unlabelled:,}")
    if pairing.moved:
        notes.append(
            "The run read its images elsewhere, so they were matched by their paths' ends."
        )
    if (threshold := model.get("score_threshold", 0)) > _USUAL_THRESHOLD:
        notes.append(f"The run kept only scores over {threshold}, which lowers AP.")
    return Evaluation(
        ap=metrics.ap,
        ap50=metrics.ap50,
        stats=metrics.stats,
        classes=metrics.classes,
        split=pairing.split,
        images=len(dataset),
        failed_images=failed,
        unmatched_images=unmatched,
        unlabelled_images=pairing.unlabelled,
        classes_not_in_model=not_in_model,
        classes_not_in_dataset=not_in_dataset,
        notes=notes,
    )


def rounded_down(threshold: float | None) -> float | None:
    """To three decimals. Rounded up, a threshold would lose the detection that set it."""
    return None if threshold is None else math.floor(threshold * 1000) / 1000


def _number(value: float | None) -> str:
    return "-" if value is None or value < 0 else f"{value:.3f}"


def _some(names: list[str]) -> str:
    more = ", ..." if len(names) > _EXAMPLES else ""
    return f"{len(names):,} ({', '.join(names[:_EXAMPLES])}{more})"
