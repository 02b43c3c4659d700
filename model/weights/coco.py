"""torchvision's COCO checkpoints."""

import hashlib
from pathlib import Path

import torch
from torch import Tensor

from model.presets import COCO_FILES
from model.weights.checkpoint import WeightsError

BASE_URL = "https://download.pytorch.org/models/"


def fetch(name: str) -> Path:
    """The checkpoint in torch's hub cache, which torchvision shares, downloaded if need be."""
    path = Path(torch.hub.get_dir(), "checkpoints", COCO_FILES[name])
    if not path.exists():
        url = BASE_URL + path.name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(url, str(path), hash_prefix=_hash_prefix(name))
        except (OSError, RuntimeError) as error:
            raise WeightsError(
                f"cannot download {url} ({error}); fetch it elsewhere and pass it as --weights FILE"
            ) from error
    return path


def recognize(data: bytes) -> str | None:
    """The name of the COCO checkpoint that `data` is, for a file fetched by hand."""
    digest = hashlib.sha256(data).hexdigest()
    return next((name for name in COCO_FILES if digest.startswith(_hash_prefix(name))), None)


def class_names() -> tuple[str, ...]:
    """A class's 1-based position is its COCO category id. Unused ids are named N/A."""
    from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights

    return tuple(FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"][1:])


def with_default_eps(name: str, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """One release needs BatchNorm eps 0. Rescale it to give the same outputs at the usual 1e-5.

    So whatever is fine-tuned from it also works in torchvision's model as built by default.
    """
    if name != "fasterrcnn_resnet50_fpn":
        return weights
    rescaled = dict(weights)
    for key, variance in weights.items():
        if key.endswith(".running_var"):
            scale = key.removesuffix("running_var") + "weight"
            rescaled[scale] = weights[scale] * (variance + 1e-5).sqrt() / variance.sqrt()
    return rescaled


def _hash_prefix(name: str) -> str:
    return Path(COCO_FILES[name]).stem.rpartition("-")[2]
