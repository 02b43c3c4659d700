"""Weights together with all that is needed to use them."""

import hashlib
import json
import warnings
from dataclasses import dataclass, field, replace
from typing import Any, Self

import safetensors.torch
import torch
from torch import Tensor

from model.faster_rcnn import FasterRCNN
from model.presets import PRESETS, Preset

FORMAT_VERSION = 1
METADATA_KEY = "rayrcnn"


class WeightsError(ValueError):
    """The weights cannot be found, read or used as asked."""


@dataclass(frozen=True)
class Checkpoint:
    preset: Preset
    weights: dict[str, Tensor] = field(repr=False)
    labels: tuple[str, ...]  # without the background
    label_ids: tuple[int, ...]

    def build(self) -> FasterRCNN:
        """The plain model on the CPU, in evaluation mode, with its own copy of the weights."""
        with torch.device("meta"):  # random weights take a second to make
            model = FasterRCNN.build(self.preset, len(self.labels) + 1)
        copies = {name: tensor.to("cpu", copy=True) for name, tensor in self.weights.items()}
        model.load_state_dict(copies, assign=True)
        return model.float().eval()

    def describe(self) -> dict[str, Any]:
        """All that decides this checkpoint's detections, as JSON values."""
        digest = hashlib.sha256()
        for name, tensor in sorted(self.weights.items()):
            if tensor.is_floating_point():  # BatchNorm's step counters decide nothing
                digest.update(name.encode())
                digest.update(tensor.detach().cpu().float().contiguous().numpy().data)
        return {"weights": digest.hexdigest(), **self._settings()}

    def to_bytes(self) -> bytes:
        """A safetensors file that describes itself, and that torchvision's model loads too."""
        description = {"format_version": FORMAT_VERSION, **self._settings()}
        tensors = {name: tensor.contiguous() for name, tensor in self.weights.items()}
        return safetensors.torch.save(tensors, {METADATA_KEY: json.dumps(description)})

    @classmethod
    def from_description(cls, description: dict[str, Any], weights: dict[str, Tensor]) -> Self:
        """The inverse of `to_bytes`, given the file's two parts."""
        if description["format_version"] > FORMAT_VERSION or description["preset"] not in PRESETS:
            raise WeightsError("a newer rayrcnn wrote this checkpoint; upgrade to read it")
        preset = replace(
            PRESETS[description["preset"]],
            min_size=description["min_size"],
            max_size=description["max_size"],
        )
        return cls(preset, weights, tuple(description["labels"]), tuple(description["label_ids"]))

    def __getstate__(self) -> dict[str, Any]:
        """Weights travel as arrays, which Ray shares between a node's workers without a copy."""
        arrays = {}
        for name, tensor in self.weights.items():
            flat = tensor.detach().cpu().contiguous().flatten()
            arrays[name] = flat.view(torch.uint8).numpy(), tensor.dtype, tensor.shape
        return vars(self) | {"weights": arrays}

    def __setstate__(self, state: dict[str, Any]) -> None:
        with warnings.catch_warnings(action="ignore"):  # read-only, and `build` copies them
            weights = {
                name: torch.from_numpy(array).view(dtype).view(shape)
                for name, (array, dtype, shape) in state["weights"].items()
            }
        vars(self).update(state, weights=weights)

    def _settings(self) -> dict[str, Any]:
        return {
            "preset": self.preset.name,
            "min_size": self.preset.min_size,
            "max_size": self.preset.max_size,
            "labels": list(self.labels),
            "label_ids": list(self.label_ids),
        }
