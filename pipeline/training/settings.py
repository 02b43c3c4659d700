"""What decides the result of a run. Workers, device and precision do not, and may change."""

import hashlib
import math
from dataclasses import asdict, dataclass, replace
from typing import Any

from model import PRESETS, Preset
from pipeline.datasets import Dataset
from pipeline.errors import UsageError

# For two images in a step. The less a start knows, the more it has to move.
_LEARNING_RATES = {"random": 1e-3, "imagenet": 2e-4}
_FINE_TUNING_RATE = 5e-5
_MAX_SCALED_BATCH = 128  # past this, a higher rate only makes training unstable


@dataclass(frozen=True, kw_only=True)
class Options:
    """As the user gave them. None asks for the default."""

    init: str
    epochs: int
    seed: int
    preset: str | None
    min_size: int | None
    max_size: int | None
    batch_size: int | None
    learning_rate: float | None

    def __post_init__(self) -> None:
        if self.preset is not None and self.preset not in PRESETS:
            raise UsageError(f"unknown preset {self.preset!r}; choose from {', '.join(PRESETS)}")
        for name in ("epochs", "batch_size", "learning_rate"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise UsageError(f"{_flag(name)} must be positive, not {value}")
        if not 0 <= self.seed < 1 << 63:
            raise UsageError(f"--seed must be from 0 to 2^63 - 1, not {self.seed}")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options with their defaults filled in, and the data that they apply to."""

    init: str
    epochs: int
    seed: int
    preset: str
    min_size: int
    max_size: int
    batch_size: int
    learning_rate: float
    labels: list[str]
    label_ids: list[int]
    data: dict[str, str]  # see `describe_data`
    asked: dict[str, Any]  # the `Options`

    @property
    def architecture(self) -> Preset:
        return replace(PRESETS[self.preset], min_size=self.min_size, max_size=self.max_size)

    def differences(self, options: Options, data: dict[str, str]) -> list[str]:
        """How a new call departs from these settings. Spelling out a default is no change."""
        changes = [
            f"{_flag(name)} was {getattr(self, name)}, now {'not given' if new is None else new}"
            for name, new in asdict(options).items()
            if new not in (self.asked[name], getattr(self, name))
        ]
        return changes + [
            f"the {part} had {self.data[part]}, now {data[part]}"
            for part in data
            if data[part] != self.data[part]
        ]


def default_learning_rate(init: str, batch_size: int) -> float:
    """Adam's rate follows the square root of the global batch."""
    scale = math.sqrt(min(batch_size, _MAX_SCALED_BATCH) / 2)
    return float(f"{_LEARNING_RATES.get(init, _FINE_TUNING_RATE) * scale:.3g}")


def describe_data(train: Dataset, val: Dataset | None) -> dict[str, str]:
    """Changes with any image name, size, box or class, but not when a dataset is moved."""
    return {"training split": _fingerprint(train), "validation split": _fingerprint(val)}


def _fingerprint(dataset: Dataset | None) -> str:
    if dataset is None:
        return "no images"
    names = [address.rpartition("/")[2] for address in dataset.images]
    digest = hashlib.sha256(repr((names, dataset.labels, dataset.label_ids)).encode())
    boxes = dataset.boxes
    for column in (dataset.sizes, boxes.images, boxes.corners, boxes.classes, boxes.ignored):
        digest.update(column.tobytes())
    return f"{len(dataset)} images and {len(boxes.classes)} boxes ({digest.hexdigest()[:8]})"


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
