"""Find a Faster R-CNN's tensors in a file, however a training script saved them."""

import argparse
import io
import json
import pickle
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from model.weights.checkpoint import METADATA_KEY, WeightsError

CLASS_WEIGHTS = "roi_heads.box_predictor.cls_score.weight"

_WRAPPER_PARTS = re.compile(r"(?<![^.])(module|_orig_mod)\.")  # from DDP and torch.compile
_OLD_KEYS = re.compile(
    r"^(?:(rpn\.head\.conv)|(backbone\.fpn\.(?:inner|layer)_blocks\.\d+))\.(weight|bias)$"
)


def read_state_dict(data: bytes) -> tuple[dict[str, Tensor], dict[str, Any] | None]:
    """The tensors under today's torchvision keys, and our description if the file has one."""
    try:
        saved, description = (
            _read_safetensors(data) if data[8:9] == b"{" else (_unpickle(data), None)
        )
    except WeightsError:
        raise
    except Exception as error:  # each layer of a damaged file raises its own type
        raise WeightsError("not a whole PyTorch or safetensors checkpoint") from error

    models = dict(_find_models(saved))
    if not models:
        raise WeightsError(f"no torchvision-style Faster R-CNN in it (no {CLASS_WEIGHTS})")
    # Beside a moving average of it, scripts call the model itself "model" or "state_dict".
    usual = [name for name in models if name in ("", "model.", "state_dict.", "model_state_dict.")]
    if len(usual or models) > 1:
        names = ", ".join(name.rstrip(".") for name in models)
        raise WeightsError(f"it holds several models ({names}); save the one to use on its own")
    tensors = models[next(iter(usual or models))]
    return {_OLD_KEYS.sub(_todays_key, key): value for key, value in tensors.items()}, description


def _read_safetensors(data: bytes) -> tuple[dict[str, Tensor], dict[str, Any] | None]:
    tensors = safetensors.torch.load(data)
    # The library reads metadata only from a path.
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    return tensors, json.loads((header.get("__metadata__") or {}).get(METADATA_KEY, "null"))


def _unpickle(data: bytes) -> object:
    try:
        with torch.serialization.safe_globals([argparse.Namespace]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if found := re.search(r"GLOBAL (\S+)", str(error)):
            raise WeightsError(
                f"it holds a pickled {found[1]}, and loading that could run code; "
                "save only the tensors, with torch.save(model.state_dict(), path)"
            ) from error
        raise


def _find_models(saved: object) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Each model's place among nested dicts and key prefixes, and its tensors."""
    tensors = {_WRAPPER_PARTS.sub("", key): tensor for key, tensor in _flatten(saved)}
    for prefix in (
        key.removesuffix(CLASS_WEIGHTS) for key in tensors if key.endswith(CLASS_WEIGHTS)
    ):
        parts = tuple(prefix + part for part in ("backbone.", "rpn.", "roi_heads."))
        yield prefix, {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(parts)}


def _flatten(saved: object, path: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(saved, Tensor):
        yield path[1:], saved.detach()
    elif isinstance(saved, Mapping):
        for key, value in saved.items():
            yield from _flatten(value, f"{path}.{key}")


def _todays_key(old: re.Match[str]) -> str:
    return f"{old[1]}.0.0.{old[3]}" if old[1] else f"{old[2]}.0.{old[3]}"
