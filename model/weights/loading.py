"""From whatever the user names to a checked `Checkpoint`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from model.faster_rcnn import FasterRCNN
from model.presets import COCO_FILES, PRESETS, Preset
from model.weights import coco
from model.weights.checkpoint import Checkpoint, WeightsError
from model.weights.state_dict import CLASS_WEIGHTS, read_state_dict

MAX_SIZE = 8192


def load_checkpoint(
    source: str | os.PathLike[str] | bytes,
    *,
    preset: str | None = None,
    labels: Sequence[str] | None = None,
    min_size: int | None = None,
    max_size: int | None = None,
) -> Checkpoint:
    """Load a COCO checkpoint by name, a local file, or a file's bytes.

    What the file does not say about itself comes from the other arguments or its tensors'
    shapes. Classes that nothing names are called by their number.
    """
    if preset is not None and preset not in PRESETS:
        raise WeightsError(f"unknown preset {preset!r}; choose from {', '.join(PRESETS)}")
    data, coco_name = _read(source)
    try:
        checkpoint = _interpret(data, coco_name, preset)
    except WeightsError as error:
        name = "the weights" if isinstance(source, bytes) else source
        raise WeightsError(f"cannot use {name}: {error}") from error
    return replace(
        checkpoint,
        preset=resized(checkpoint.preset, min_size, max_size),
        labels=checkpoint.labels if labels is None else _checked(labels, len(checkpoint.labels)),
    )


def _read(source: str | os.PathLike[str] | bytes) -> tuple[bytes, str | None]:
    if isinstance(source, str) and source in COCO_FILES:
        return coco.fetch(source).read_bytes(), source
    try:
        data = source if isinstance(source, bytes) else Path(source).expanduser().read_bytes()
    except OSError as error:
        raise WeightsError(
            f"cannot read {error.filename}: {error.strerror}; "
            f"give a checkpoint file or one of {', '.join(COCO_FILES)}"
        ) from error
    return data, coco.recognize(data)


def _interpret(data: bytes, coco_name: str | None, preset: str | None) -> Checkpoint:
    weights, description = read_state_dict(data)
    # A sum is finite only if every term is, and takes one pass.
    if broken := [key for key, value in weights.items() if not value.float().sum().isfinite()]:
        raise WeightsError(f"{broken[0]} holds NaN or infinity")
    if description:
        checkpoint = Checkpoint.from_description(description, weights)
        return replace(checkpoint, preset=_fitting(weights, preset or checkpoint.preset))

    ids = tuple(range(1, len(weights[CLASS_WEIGHTS])))
    if not ids:
        raise WeightsError("it has no class but the background")
    if coco_name:
        weights = coco.with_default_eps(coco_name, weights)
    labels = coco.class_names() if coco_name else tuple(map(str, ids))
    return Checkpoint(_fitting(weights, preset or coco_name), weights, labels, ids)


def _fitting(weights: dict[str, Tensor], wanted: Preset | str | None) -> Preset:
    """The wanted preset if the weights fit it, or else the only one that they do."""
    if wanted:
        candidates = [PRESETS[wanted] if isinstance(wanted, str) else wanted]
    else:
        candidates = list(PRESETS.values())
    misfits = {preset: _misfits(weights, preset) for preset in candidates}
    fitting = [preset for preset in candidates if not misfits[preset]]
    if len(fitting) > 1:
        names = " and ".join(preset.name for preset in fitting)
        raise WeightsError(f"its tensors fit both {names}; say which with --preset")
    if not fitting:
        nearest = min(candidates, key=lambda preset: len(misfits[preset]))
        which = nearest.name if wanted else f"any preset (the nearest is {nearest.name})"
        raise WeightsError(f"it does not fit {which}: {misfits[nearest][0]}")
    return fitting[0]


def _misfits(weights: dict[str, Tensor], preset: Preset) -> list[str]:
    with torch.device("meta"):
        expected = FasterRCNN.build(preset, len(weights[CLASS_WEIGHTS])).state_dict()
    problems = []
    for key in expected | weights:
        if key.endswith("num_batches_tracked"):  # frozen BatchNorm has none
            continue
        if key not in weights or key not in expected:
            problems.append(f"{key} is {'missing' if key in expected else 'unexpected'}")
        elif weights[key].shape != expected[key].shape:
            found, needed = list(weights[key].shape), list(expected[key].shape)
            problems.append(f"{key} has shape {found}, not {needed}")
    return problems


def resized(preset: Preset, min_size: int | None, max_size: int | None) -> Preset:
    """The preset with the sizes that the user asked for."""
    short = preset.min_size if min_size is None else min_size
    long = preset.max_size if max_size is None else max_size
    if not (1 <= short <= MAX_SIZE and 1 <= long <= MAX_SIZE):
        raise WeightsError(f"--min-size and --max-size must be from 1 to {MAX_SIZE}")
    if min_size is not None and short > long:
        raise WeightsError(f"--min-size {short} is over --max-size {long}; raise --max-size too")
    return replace(preset, min_size=short, max_size=long)


def _checked(labels: Sequence[str], count: int) -> tuple[str, ...]:
    names = tuple(map(str.strip, labels.split(",") if isinstance(labels, str) else labels))
    if len(names) == count + 1 and names[0].strip("_").lower() == "background":
        names = names[1:]
    if len(names) != count:
        raise WeightsError(
            f"the weights have {count} classes besides the background, "
            f"but --labels names {len(names)}"
        )
    return names
