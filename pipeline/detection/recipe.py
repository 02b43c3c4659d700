"""The model as the user asked for it. Its weights are loaded only when they are needed."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import model
from pipeline import weights
from pipeline.errors import UsageError
from pipeline.weights import Labels


@dataclass(frozen=True, kw_only=True)
class Recipe:
    weights: model.Checkpoint | str | os.PathLike[str] = model.DEFAULT_WEIGHTS
    preset: str | None = None
    labels: Labels = None
    min_size: int | None = None
    max_size: int | None = None
    precision: str = "auto"
    score_threshold: float = model.DEFAULT_SCORE_THRESHOLD
    device: str = "auto"

    def __post_init__(self) -> None:
        for name, choices in (("precision", model.PRECISIONS), ("device", ("auto", "cpu", "cuda"))):
            if (value := getattr(self, name)) not in choices:
                raise UsageError(f"unknown {name} {value!r}; choose from {', '.join(choices)}")
        if not 0 <= self.score_threshold <= 1:
            raise UsageError(f"--score-threshold must be from 0 to 1, not {self.score_threshold}")
        if (self.precision, self.device) == ("int8", "cuda"):
            raise UsageError("--precision int8 runs on the CPU only")

    @property
    def usable_device(self) -> str:
        return "cpu" if self.precision == "int8" else self.device

    @property
    def images_per_task(self) -> int:
        """A guess at what keeps a core busy for a second or two."""
        preset = self.checkpoint.preset
        pixels = 3e6 if preset.backbone.startswith("resnet") else 12e6
        return max(1, int(pixels / (preset.min_size * preset.max_size)))

    @cached_property
    def checkpoint(self) -> model.Checkpoint:
        options = {
            name: getattr(self, name) for name in ("preset", "labels", "min_size", "max_size")
        }
        if isinstance(self.weights, str | os.PathLike):
            return weights.load(self.weights, **options)
        if any(value is not None for value in options.values()):
            raise UsageError("a Checkpoint has its own preset, labels and sizes")
        return self.weights

    @cached_property
    def description(self) -> dict[str, Any]:
        """All that decides the results.

        `auto` stays `auto`: it promises the same accuracy everywhere, so a night on other
        hardware is not another model.
        """
        settings = {"precision": self.precision, "score_threshold": float(self.score_threshold)}
        return self.checkpoint.describe() | settings

    @cached_property
    def request(self) -> dict[str, Any] | None:
        """Cheap to find, and equal only for equal descriptions."""
        if not isinstance(self.weights, str | os.PathLike):
            return None
        file = weights.locate(self.weights)
        names = ("preset", "min_size", "max_size", "precision", "score_threshold")
        request = {"weights": file.address, "weights_version": file.version}
        labels = weights.class_names(self.labels)
        return request | {"labels": labels} | {name: getattr(self, name) for name in names}

    def builder(self, device: str) -> Callable[[], Any]:
        """What a detector actor calls to get its detector."""
        return partial(
            model.Detector,
            self.checkpoint,
            device=device,
            precision=self.precision,
            score_threshold=self.score_threshold,
        )

    def preprocessing(self, device: str) -> dict[str, Any]:
        """The arguments of the `PreprocessStage` that feeds that detector."""
        sizes = {name: self.description[name] for name in ("min_size", "max_size")}
        return sizes | {"precision": self.precision, "device": device}
