import argparse
import hashlib
import io
import json
import os
import pickle
from dataclasses import replace

import pytest
import safetensors.torch
import torch
from torch import nn

from model import COCO_FILES, PRESETS, Detector, WeightsError, load_checkpoint
from model.weights import coco
from tests.support.oracle import (
    as_arrays,
    assert_same_detections,
    scene,
    small_twins,
    torchvision_detections,
    torchvision_model,
)

NAME = "fasterrcnn_resnet18_fpn"
MOBILE = "fasterrcnn_mobilenet_v3_large_320_fpn"


def pickled(value, **options):
    buffer = io.BytesIO()
    torch.save(value, buffer, **options)
    return buffer.getvalue()


def zeros_for(name, num_classes):
    """A state dict with the right shapes that pickles to almost nothing."""
    with torch.device("meta"):
        shapes = torchvision_model(name, num_classes).state_dict()
    return {key: torch.zeros(()).expand(value.shape) for key, value in shapes.items()}


@pytest.fixture(scope="module")
def weights():
    blank = zeros_for(NAME, 4)
    return {
        key: value[(0,) * value.ndim].add(i).expand(value.shape)
        for i, (key, value) in enumerate(blank.items())
    }


def prefixed(weights, prefix):
    return {prefix + key: value for key, value in weights.items()}


def with_old_keys(weights):
    renamed = {key.replace("conv.0.0.", "conv."): value for key, value in weights.items()}
    return {
        ".".join(key.rsplit(".0.", 1)) if "_blocks." in key else key: value
        for key, value in renamed.items()
    }


SAVED_AS = {
    "plain": pickled,
    "legacy pickle": lambda w: pickled(w, _use_new_zipfile_serialization=False),
    "safetensors": lambda w: safetensors.torch.save({k: v.contiguous() for k, v in w.items()}),
    "old keys": lambda w: pickled(with_old_keys(w)),
    "compiled": lambda w: pickled({k.replace("rpn.", "rpn._orig_mod."): v for k, v in w.items()}),
    "lightning": lambda w: pickled({"state_dict": prefixed(w, "net."), "epoch": 3}),
    "training script": lambda w: pickled(
        {
            "model_ema": zeros_for(NAME, 4),
            "model": prefixed(w, "module."),
            "optimizer": {"state": {0: {"momentum_buffer": torch.ones(3)}}},
            "args": argparse.Namespace(lr=0.02),
        }
    ),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_reads_state_dicts_as_scripts_save_them(form, weights):
    checkpoint = load_checkpoint(SAVED_AS[form](weights), preset=NAME)
    assert checkpoint.weights.keys() == weights.keys()
    assert all(torch.equal(checkpoint.weights[key], value) for key, value in weights.items())
    assert checkpoint.labels == ("1", "2", "3")


@pytest.mark.parametrize(
    "name",
    [NAME, "fasterrcnn_resnet50_fpn", "fasterrcnn_resnet50_fpn_v2", "fasterrcnn_mobilenet_v2"],
)
def test_reads_the_preset_off_the_shapes(name):
    assert load_checkpoint(pickled(zeros_for(name, 3))).preset == PRESETS[name]


def test_own_format_describes_itself_and_loads_into_torchvision(twins, tmp_path):
    theirs, checkpoint = twins
    checkpoint = replace(checkpoint, labels=("a", "é,b", "c"), label_ids=(0, 7, 90))
    path = tmp_path / "best.safetensors"
    path.write_bytes(checkpoint.to_bytes())

    assert load_checkpoint(path).describe() == checkpoint.describe()
    assert not any(theirs.load_state_dict(safetensors.torch.load_file(path)))


def test_description_follows_the_weights(twins):
    checkpoint, key = twins[1], "rpn.head.cls_logits.bias"
    changed = replace(checkpoint, weights=checkpoint.weights | {key: checkpoint.weights[key] + 1})
    assert changed.describe()["weights"] != checkpoint.describe()["weights"]


@pytest.mark.parametrize("labels", [["a", "b", "c"], "a, b ,c", ["__background__", "a", "b", "c"]])
def test_labels(labels, weights):
    assert load_checkpoint(pickled(weights), preset=NAME, labels=labels).labels == ("a", "b", "c")


def from_the_future(weights):
    description = json.dumps({"format_version": 99, "preset": NAME})
    tensors = {key: value.contiguous() for key, value in weights.items() if "predictor" in key}
    return safetensors.torch.save(tensors, {"rayrcnn": description})


REFUSED = {
    "not a whole": lambda w: (pickled(w)[:-100], {}),
    "PyTorch or safetensors": lambda w: (b"<html>Access denied</html>", {}),
    "no torchvision-style": lambda w: (pickled(nn.Linear(2, 2).state_dict()), {}),
    r"several models \(a, b\)": lambda w: (pickled({"a": w, "b": w}), {}),
    "newer rayrcnn": lambda w: (from_the_future(w), {}),
    "rpn.x holds NaN": lambda w: (pickled(w | {"rpn.x": torch.tensor(torch.nan)}), {}),
    f"nearest is {NAME}.*rpn.x is unexpected": lambda w: (
        pickled(w | {"rpn.x": torch.ones(1)}),
        {},
    ),
    "does not fit fasterrcnn_mobilenet_v2": lambda w: (
        pickled(w),
        {"preset": "fasterrcnn_mobilenet_v2"},
    ),
    "say which with --preset": lambda w: (pickled(zeros_for(MOBILE, 3)), {}),
    "unknown preset": lambda w: (b"", {"preset": "yolo"}),
    "3 classes.*names 2": lambda w: (pickled(w), {"preset": NAME, "labels": ["a", "b"]}),
    "raise --max-size too": lambda w: (pickled(w), {"preset": NAME, "min_size": 1500}),
    "from 1 to 8192": lambda w: (pickled(w), {"preset": NAME, "max_size": 0}),
    "No such file": lambda w: ("missing.pth", {}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals_name_the_cause(message, weights):
    source, options = REFUSED[message](weights)
    with pytest.raises(WeightsError, match=message):
        load_checkpoint(source, **options)


def test_never_runs_pickled_code(weights, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(WeightsError, match=r"pickled \w+\.mkdir"):
        load_checkpoint(pickled({"model": weights, "hook": Trap()}))
    assert not (tmp_path / "ran").exists()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A folder that stands for the download site, and an empty hub cache."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(coco, "BASE_URL", tmp_path.as_uri() + "/")
    return tmp_path


def test_coco_names_are_torchvisions():
    from torchvision.models import get_model_weights

    for name, file in COCO_FILES.items():
        assert get_model_weights(name).COCO_V1.url == coco.BASE_URL + file


def test_coco_weights_are_fetched_once_and_known_as_a_file_too(hub, monkeypatch):
    data = pickled(zeros_for(MOBILE, 91))
    published = hub / f"mobile-{hashlib.sha256(data).hexdigest()[:8]}.pth"
    published.write_bytes(data)
    monkeypatch.setitem(COCO_FILES, MOBILE, published.name)

    load_checkpoint(MOBILE)
    by_hand = published.rename(hub / "renamed.pth")
    for checkpoint in (load_checkpoint(MOBILE), load_checkpoint(by_hand)):
        assert checkpoint.preset == PRESETS[MOBILE]
        names = dict(zip(checkpoint.label_ids, checkpoint.labels, strict=True))
        assert (names[1], names[18], names[90]) == ("person", "dog", "toothbrush")


@pytest.mark.parametrize("served", [None, b"a captive portal's page"])
def test_failed_download_says_how_to_pass_a_file(hub, served):
    if served:
        (hub / COCO_FILES[MOBILE]).write_bytes(served)
    with pytest.raises(WeightsError, match=r"cannot download .* --weights FILE"):
        load_checkpoint(MOBILE)
    assert not list(hub.glob("cache/**/*.pth*"))


def test_first_coco_release_behaves_as_with_eps_zero(hub):
    name = "fasterrcnn_resnet50_fpn"
    theirs, small = small_twins(name, 91, proposals=10)
    theirs.roi_heads.box_predictor.cls_score.weight.data *= 3
    stem = theirs.backbone.body
    for tensor, factor in (
        (stem.conv1.weight, 1e-3),
        (stem.bn1.running_mean, 1e-3),
        (stem.bn1.running_var, 1e-6),
    ):
        tensor.data *= factor  # a variance at which eps matters
    for layer in theirs.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.eps = 1e-30
    cached = hub / "cache/hub/checkpoints" / COCO_FILES[name]
    cached.parent.mkdir(parents=True)
    torch.save(theirs.state_dict(), cached)

    ours = Detector(replace(load_checkpoint(name), preset=small.preset), precision="fp32")
    image = scene(90, 120)
    assert_same_detections(as_arrays(ours(image)), torchvision_detections(theirs, image))


def test_a_pickled_checkpoint_is_whole_and_its_weights_stay_out_of_band(twins):
    odd = torch.arange(6.0).bfloat16()
    weights = twins[1].weights | {"transposed": odd.view(2, 3).T, "strided": odd[::2]}
    checkpoint, buffers = replace(twins[1], weights=weights), []
    data = pickle.dumps(checkpoint, protocol=5, buffer_callback=buffers.append)
    assert len(data) < 100_000
    loaded = pickle.loads(data, buffers=buffers)
    assert loaded.describe() == checkpoint.describe()
    torch.testing.assert_close(loaded.weights, weights, rtol=0, atol=0)
