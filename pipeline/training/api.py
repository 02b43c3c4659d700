"""`pipeline.train`: check the call, begin or resume the run, and sum it up."""

import os
import sys
import time
from dataclasses import asdict, dataclass, replace

import ray

import model
from pipeline import storage, weights
from pipeline.cluster import connect
from pipeline.datasets import Dataset, open_dataset
from pipeline.errors import UsageError
from pipeline.metrics import match_names
from pipeline.tables.lease import Lease
from pipeline.training.folder import STATE, RunFolder
from pipeline.training.launch import Job, launch
from pipeline.training.placement import place
from pipeline.training.settings import Options, Settings, default_learning_rate, describe_data

_NAMED_STARTS = ("coco", "imagenet", "random")
_CHOICES = {"precision": ("auto", "fp32", "fp16", "bf16"), "device": ("auto", "cpu", "cuda")}


@dataclass(frozen=True)
class TrainingSummary:
    weights: str  # the best checkpoint
    epochs: int
    best_epoch: int
    loss: float  # this and the scores are the best epoch's
    ap: float | None  # None without a validation split
    ap50: float | None
    unreadable: dict[str, str]  # images left out, with causes
    seconds: float

    def __str__(self) -> str:
        lines = [f"Epoch {self.best_epoch} of {self.epochs} is in {self.weights}"]
        if self.ap is not None and self.ap50 is not None:
            lines.append(f"Validation AP {100 * self.ap:.1f}, AP50 {100 * self.ap50:.1f}")
        if self.unreadable:
            lines.append(f"Images left out because they do not decode: {len(self.unreadable):,}")
        return "\n".join(lines)


def train(
    dataset: str | os.PathLike[str],
    run: str | os.PathLike[str],
    *,
    init: str | os.PathLike[str] = "coco",
    preset: str | None = None,
    split: str | None = None,
    val_split: str | None = None,
    epochs: int = 12,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    min_size: int | None = None,
    max_size: int | None = None,
    seed: int = 0,
    workers: int | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> TrainingSummary:
    """Train on `dataset` into the folder `run`, or finish the training that is there."""
    began = time.monotonic()
    is_name = init in (*_NAMED_STARTS, *model.COCO_FILES)
    options = Options(
        init=str(init) if is_name else storage.canonical(init),
        epochs=epochs,
        seed=seed,
        preset=preset,
        min_size=min_size,
        max_size=max_size,
        batch_size=batch_size,
        learning_rate=learning_rate,
    )
    _check_resources(workers, device=device, precision=precision)
    folder = RunFolder(storage.canonical(run))
    training, validation = _read_splits(dataset, split, val_split)
    data = describe_data(training, validation)

    with Lease(folder.address) as lease:
        settings = folder.settings()
        if settings and (changes := settings.differences(options, data)):
            raise UsageError(
                f"{folder.address} holds a run with other settings: {'; '.join(changes)}. "
                "Use a new RUN, with --init set to this one to start from its best checkpoint"
            )
        if settings is None or len(folder.history().epochs) < epochs:
            if settings and not storage.stat(folder / STATE):
                raise UsageError(f"cannot resume without {folder / STATE}; use a new RUN")
            start = None if settings else _starting_point(options, training)
            with connect() as is_private:
                nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
                placement = place(nodes, workers, device, can_grow=not is_private)
                size = (
                    settings.batch_size if settings else batch_size or placement.default_batch_size
                )
                if size < placement.workers:
                    if workers:
                        raise UsageError(f"a global batch of {size} cannot feed {workers} workers")
                    placement = replace(placement, workers=size)
                if start:
                    settings = _settle(options, start, size, data)
                    folder.begin(settings, start)
                assert settings
                launch(Job(folder, settings, training, validation, placement, precision), lease)
        folder.finish()

    history = folder.history()
    best = history.best
    return TrainingSummary(
        weights=folder / weights.BEST,
        epochs=epochs,
        best_epoch=best["epoch"],
        loss=best["loss"],
        ap=best["ap"],
        ap50=best["ap50"],
        unreadable=history.unreadable,
        seconds=round(time.monotonic() - began, 1),
    )


def _check_resources(workers: int | None, **chosen: str) -> None:
    if workers is not None and workers < 1:
        raise UsageError(f"--workers must be positive, not {workers}")
    for name, value in chosen.items():
        if value not in _CHOICES[name]:
            raise UsageError(f"--{name} must be one of {', '.join(_CHOICES[name])}, not {value!r}")


def _read_splits(
    dataset: str | os.PathLike[str], split: str | None, val_split: str | None
) -> tuple[Dataset, Dataset | None]:
    source = open_dataset(dataset)
    split = split or source.default_split("train")
    training = source.read(split)
    _say(str(training.check))
    if not any(training.check.counts.values()):
        raise UsageError(f"the {training.check.title} has no box to learn from")
    if not val_split and (usual := source.find_split("val")) != source.find_split(split):
        val_split = usual
    if not val_split:
        _say("There is no validation split, so the last epoch will count as the best.")
        return training, None
    validation = source.read(val_split)
    _say(str(validation.check))
    if not any(match_names(training.labels, validation.labels)):
        raise UsageError(f"the {validation.check.title} shares no class with the training split")
    if shared := len(set(training.images) & set(validation.images)):
        _say(f"{shared:,} validation images are also trained on, so AP will read too high.")
    return training, validation


def _starting_point(options: Options, training: Dataset) -> "model.Checkpoint":
    name = options.preset or model.DEFAULT_WEIGHTS
    if options.init == "coco" and name not in model.COCO_FILES:
        raise UsageError(
            f"{name} has no COCO weights; use --init imagenet, or one of "
            + ", ".join(model.COCO_FILES)
        )
    source: model.Checkpoint | str = options.init
    preset = model.PRESETS[name]
    try:
        if source not in ("imagenet", "random"):
            source = weights.load(name if source == "coco" else options.init, preset=options.preset)
            preset = source.preset
        preset = model.resized(preset, options.min_size, options.max_size)
        classes = training.labels, training.label_ids
        return model.initial_checkpoint(preset, *classes, source=source, seed=options.seed)
    except (model.WeightsError, UsageError) as error:
        raise UsageError(str(error).replace("--weights", "--init")) from error


def _settle(
    options: Options, start: "model.Checkpoint", batch_size: int, data: dict[str, str]
) -> Settings:
    return Settings(
        init=options.init,
        epochs=options.epochs,
        seed=options.seed,
        preset=start.preset.name,
        min_size=start.preset.min_size,
        max_size=start.preset.max_size,
        batch_size=batch_size,
        learning_rate=options.learning_rate or default_learning_rate(options.init, batch_size),
        labels=list(start.labels),
        label_ids=list(start.label_ids),
        data=data,
        asked=asdict(options),
    )


def _say(line: str) -> None:
    print(line, file=sys.stderr)
