"""Detection, training and evaluation over local folders and buckets."""

from importlib import import_module
from typing import Any

from pipeline.errors import RunError, UsageError

# Imported on first use, so that no command or Ray worker pays for another's libraries.
_HOMES: dict[str, str] = {
    "detect": "pipeline.detection.job",
    "TooManyFailed": "pipeline.detection.job",
    "pack": "pipeline.packing",
    "PreprocessStage": "pipeline.detection.preprocessing",
    "DetectStage": "pipeline.detection.detecting",
    "train": "pipeline.training.api",
    "evaluate": "pipeline.evaluation",
    "export": "pipeline.exporting",
    "report": "pipeline.reporting",
}

__all__ = ["RunError", "UsageError", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'pipeline' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
