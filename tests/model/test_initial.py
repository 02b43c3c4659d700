"""The weights that training starts from, and the schedule."""

import huggingface_hub
import pytest
import safetensors.torch
import torch
import torchvision

from model import PRESETS, Recipe, WeightsError, initial_checkpoint

TINY, RESNET = PRESETS["fasterrcnn_tiny"], PRESETS["fasterrcnn_resnet18_fpn"]
SCORES, BOXES = (f"roi_heads.box_predictor.{name}.weight" for name in ("cls_score", "bbox_pred"))


def test_new_classes_swap_the_predictor_but_keep_those_of_the_same_name():
    old = initial_checkpoint(TINY, ["cat", "dog", "emu"], [1, 2, 3], source="random", seed=1)
    new = initial_checkpoint(TINY, ["Emu", "fox"], [5, 9], source=old)
    assert (new.labels, new.label_ids) == (("Emu", "fox"), (5, 9))
    assert torch.equal(new.weights[SCORES][:2], old.weights[SCORES][[0, 3]])
    assert torch.equal(new.weights[BOXES][4:8], old.weights[BOXES][12:16])
    assert not (new.weights[SCORES][2] == old.weights[SCORES]).any()
    kept = [key for key in old.weights if "box_predictor" not in key]
    assert all(torch.equal(new.weights[key], old.weights[key]) for key in kept)


def test_imagenet_fills_a_resnet(tmp_path, monkeypatch):
    classifier = torchvision.models.resnet18().state_dict()  # timm's copy has the same keys
    safetensors.torch.save_file(classifier, tmp_path / "model.safetensors")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, name: tmp_path / name)
    start = initial_checkpoint(RESNET, ["a"], [1], source="imagenet")
    for key in classifier.keys() - {"fc.weight", "fc.bias"}:
        assert torch.equal(start.weights[f"backbone.body.{key}"], classifier[key])


def test_imagenet_fills_a_mobilenet_from_timms_names(tmp_path, monkeypatch):
    names = ["conv_stem", "bn1", *(f"blocks.0.0.{n}" for n in ("conv_dw", "bn1", "conv_pw", "bn2"))]
    for stage, blocks in enumerate((2, 3, 4, 3, 3, 1), 1):
        layers = ("conv_pw", "bn1", "conv_dw", "bn2", "conv_pwl", "bn3")
        names += [f"blocks.{stage}.{block}.{layer}" for block in range(blocks) for layer in layers]
    features = torchvision.models.mobilenet_v2().features
    with_weights = [layer for layer in features.modules() if hasattr(layer, "weight")]
    timm = {
        f"{name}.{key}": tensor.add_(torch.randint(9, tensor.shape))
        for name, layer in zip([*names, "conv_head", "bn2"], with_weights, strict=True)
        for key, tensor in layer.state_dict().items()
    }
    safetensors.torch.save_file(timm, tmp_path / "model.safetensors")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, name: tmp_path / name)
    start = initial_checkpoint(PRESETS["fasterrcnn_mobilenet_v2"], ["a"], [1], source="imagenet")
    for key, tensor in features.state_dict().items():
        assert torch.equal(start.weights[f"backbone.{key}"], tensor)


def test_failed_download_never_falls_back_to_random_weights(monkeypatch):
    def offline(*_):
        raise OSError("no network")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    with pytest.raises(WeightsError, match=r"timm/resnet18.*no network.*--init"):
        initial_checkpoint(RESNET, ["a"], [1], source="imagenet")


def test_rate_warms_up_and_then_decays():
    rates = list(map(Recipe(learning_rate=1.0, steps=200).rate_at, range(200)))
    assert rates[:10] == sorted(rates[:10]) and rates[9:] == sorted(rates[9:], reverse=True)
    assert (rates[0], rates[9], rates[100], rates[-1]) == pytest.approx((0.1, 1, 0.5, 0), abs=0.01)
