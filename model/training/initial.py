"""The weights that training starts from."""

import re
from collections.abc import Sequence
from dataclasses import replace

import safetensors.torch
import torch
from torch import Tensor, nn

from model.faster_rcnn import FasterRCNN
from model.presets import Preset
from model.training.speedups import body_of
from model.weights.checkpoint import Checkpoint, WeightsError

IMAGENET_MODELS = {
    "resnet18": "timm/resnet18.tv_in1k",
    "resnet50": "timm/resnet50.tv_in1k",
    "mobilenet_v2": "timm/mobilenetv2_100.ra_in1k",
    "mobilenet_v3_large": "timm/mobilenetv3_large_100.ra_in1k",
}
_PREDICTOR = "roi_heads.box_predictor."


def initial_checkpoint(
    preset: Preset,
    labels: Sequence[str],
    label_ids: Sequence[int],
    *,
    source: Checkpoint | str,
    seed: int = 0,
) -> Checkpoint:
    """A model for these classes from `random`, `imagenet`, or another detector's checkpoint."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = FasterRCNN.build(preset, len(labels) + 1)
        predictor = model.roi_heads.box_predictor
        for layer, spread in ((predictor.cls_score, 0.01), (predictor.bbox_pred, 0.001)):
            nn.init.normal_(layer.weight, std=spread)
            nn.init.zeros_(layer.bias)
    if source == "imagenet":
        _load_classifier(body_of(model), _download(preset))
    start = Checkpoint(preset, model.state_dict(), tuple(labels), tuple(label_ids))
    return _inherit(start, source) if isinstance(source, Checkpoint) else start


def _inherit(fresh: Checkpoint, source: Checkpoint) -> Checkpoint:
    """All of `source` but its predictor, of which only classes of the same name carry over."""
    known = {label.casefold(): row for row, label in enumerate(source.labels, 1)}
    rows = {new: known.get(label.casefold()) for new, label in enumerate(fresh.labels, 1)}
    pairs = [(new, old) for new, old in rows.items() if old]
    weights = fresh.weights | {k: v for k, v in source.weights.items() if _PREDICTOR not in k}
    for key in (key for key in weights if _PREDICTOR in key):
        ours = weights[key].unflatten(0, (len(fresh.labels) + 1, -1))
        theirs = source.weights[key].unflatten(0, (len(source.labels) + 1, -1))
        for new, old in [(0, 0), *pairs] if pairs else ():
            ours[new] = theirs[old]
    return replace(fresh, weights=weights)


def _download(preset: Preset) -> dict[str, Tensor]:
    from huggingface_hub import hf_hub_download

    if (name := IMAGENET_MODELS.get(preset.backbone)) is None:
        raise WeightsError(f"{preset.name} has no ImageNet weights; use --init random")
    try:
        path = hf_hub_download(name, "model.safetensors")
    except Exception as error:  # its HTTP client has errors of its own
        raise WeightsError(
            f"cannot download {name} from Hugging Face ({str(error).splitlines()[0]}); "
            "fill its cache elsewhere, or pass a checkpoint as --init"
        ) from error
    return safetensors.torch.load_file(path)


def _load_classifier(body: nn.Module, timm: dict[str, Tensor]) -> None:
    wanted = body.state_dict()
    if "conv_stem.weight" in timm:  # a MobileNet: timm has other names for the same sequence
        layers = sorted({key.rpartition(".")[0] for key in timm}, key=_timm_position)
        ours = dict.fromkeys(key.rpartition(".")[0] for key in wanted)
        renamed = dict(zip(layers, ours, strict=False))  # the classifier's own layers come last
        parts = ((*key.rpartition(".")[::2], value) for key, value in timm.items())
        timm = {f"{renamed.get(layer)}.{name}": value for layer, name, value in parts}
    body.load_state_dict({key: timm[key] for key in wanted})


def _timm_position(layer: str) -> tuple[int, ...]:
    """Where a layer of a timm MobileNet comes in the forward pass."""
    if not (block := re.fullmatch(r"blocks\.(\d+)\.(\d+)\.(.+)", layer)):
        outer = {"conv_stem": -2, "bn1": -1, "conv_head": 100, "bn2": 101, "classifier": 102}
        return (outer[layer],)
    order = "conv conv_pw bn1 conv_dw bn2 se.conv_reduce se.conv_expand conv_pwl bn3"
    if block[1] == "0":  # the first block does not expand
        order = "conv_dw bn1 conv_pw bn2"
    return int(block[1]), int(block[2]), order.split().index(block[3])
