"""Detection, training and evaluation over local folders and buckets."""

from model.lazy import lazy_getattr
from pipeline.errors import RunError, UsageError

# Imported on first use, so that no command or Ray worker pays for another's libraries.
_HOMES = {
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
__getattr__ = lazy_getattr(__name__, _HOMES)
