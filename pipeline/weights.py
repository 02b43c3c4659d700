"""What `--weights`, `--init` and `--labels` may name."""

from __future__ import annotations

import csv
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

import model
from pipeline import storage
from pipeline.errors import UsageError

BEST = "best.safetensors"  # in a training run's folder

Labels = str | os.PathLike[str] | Sequence[str] | None


def locate(weights: str | os.PathLike[str]) -> storage.Entry:
    """The checkpoint that a COCO name, a file or a training run stands for. Imports no torch."""
    if isinstance(weights, str) and weights in model.COCO_FILES:
        return storage.Entry(weights, 0, model.COCO_FILES[weights])
    address = storage.canonical(weights)
    if entry := _checkpoint_at(address):
        return entry
    advice = (
        f"give a checkpoint file, a training run that holds {BEST}, "
        f"or one of {', '.join(model.COCO_FILES)}"
    )
    # Most checkpoints are too large for `ray job submit` to upload with the working directory.
    if storage.is_local(address) and (home := _ray_node_folder()):
        if entry := _checkpoint_at(storage.canonical(Path(home, weights))):
            return entry
        advice = "`ray job submit` uploads no git-ignored file, so put the weights in a bucket"
    raise UsageError(f"no weights at {address}: {advice}")


def _checkpoint_at(address: str) -> storage.Entry | None:
    entry = storage.stat(address) or storage.stat(storage.join(address, BEST))
    return entry if entry and entry.size >= 0 else None


def _ray_node_folder() -> str | None:
    """Where the Ray node that runs this job was started, if one does."""
    return next((p.cwd() for p in psutil.Process().parents() if p.name() == "raylet"), None)


def load(
    weights: str | os.PathLike[str], *, labels: Labels = None, **options: Any
) -> model.Checkpoint:
    """`model.load_checkpoint`, also for URIs, training runs and label files."""
    address, names = locate(weights).address, class_names(labels)
    source = address if storage.is_local(address) else storage.read(address)
    try:
        return model.load_checkpoint(source, labels=names, **options)
    except model.WeightsError as error:
        raise UsageError(str(error).replace("use the weights:", f"use {address}:")) from error


def class_names(labels: Labels) -> list[str] | None:
    """Names from a list, from comma-separated text, or from a file with one on each line."""
    if labels is None:
        return None
    if not isinstance(labels, str | os.PathLike):
        return list(labels)
    text = os.fspath(labels).strip()
    is_file = os.path.isfile(text) or text.lower().endswith((".txt", ".names", ".csv"))  # noqa: PTH113
    if is_file or "://" in text:
        try:
            text = storage.read(storage.canonical(text)).decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise UsageError(f"{labels} is not UTF-8 text") from error
    names = text.strip().splitlines()
    if len(names) == 1:
        names = next(csv.reader(names, skipinitialspace=True))
    return [name.strip() for name in names if name.strip()]
