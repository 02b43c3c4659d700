import contextlib
import copy
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from model import PRESETS, Detector, FasterRCNN, ImageBatch
from model.engine import inference_model
from model.gpu import engine as engine_module
from model.gpu.convolution import CudnnConv, OverflowWatch, apply_cudnn_fusion
from model.gpu.self_check import check_kernels
from tests.kernels.shim import emulated_cuda
from tests.model.gpu.simulation import GIB, Recorder, cudnn_add_relu, simulated_card, stand_in_cudnn
from tests.support.gpu import CUDA
from tests.support.oracle import (
    as_arrays,
    assert_same_detections,
    scene,
    small_twins,
    torchvision_detections,
)

WIDE, TALL = (30, 60), (60, 30)


@pytest.fixture(scope="module")
def tiny_twins():
    return small_twins("fasterrcnn_resnet18_fpn", min_size=32, max_size=64, proposals=10)


@pytest.fixture
def checkpoint(tiny_twins):
    return tiny_twins[1]


@pytest.fixture(params=["simulated", CUDA])
def device(request):
    with simulated_card() if request.param == "simulated" else contextlib.nullcontext():
        yield "cpu" if request.param == "simulated" else "cuda"


def scenes(shape, count, seed=0):
    return [scene(*shape, seed=seed + index) for index in range(count)]


def row(found, index):
    return [part[index, : found.counts[index]].numpy() for part in found[:3]]


def assert_like_torchvision(theirs, images, found):
    assert len(found.counts) == len(images)
    for index, image in enumerate(images):
        assert_same_detections(row(found, index), torchvision_detections(theirs, image))


def fused_layers(detector):
    return [m.works for m in detector._engine.model.modules() if isinstance(m, CudnnConv)]


def test_eager_captured_and_replayed_batches_equal_torchvision(device, tiny_twins):
    theirs, checkpoint = tiny_twins
    detector = Detector(checkpoint, device=device, precision="fp32")
    plan = [(WIDE, 1), (TALL, 1), (WIDE, 1), (TALL, 1), ((29, 61), 1), (TALL, 3), (TALL, 7)]
    groups = [scenes(shape, count, seed=10 * i) for i, (shape, count) in enumerate(plan)]
    results = list(detector.stream(map(detector.transform.batch, groups)))
    for images, found in zip(groups, results, strict=True):
        assert_like_torchvision(theirs, images, found)
    assert len(detector._engine._graphs._graphs) == 3  # one wide, one tall and two tall images


def test_the_cuda_source_inside_the_engine_equals_torchvision(tiny_twins):
    theirs, checkpoint = tiny_twins
    with simulated_card(), emulated_cuda():
        detector, image = Detector(checkpoint, device="cpu", precision="fp32"), scene(*WIDE)
        found = as_arrays(detector(image))
    assert_same_detections(found, torchvision_detections(theirs, image))


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_half_precision_is_fused_and_replays_as_it_ran(device, tiny_twins, precision):
    theirs, checkpoint = tiny_twins
    detector, image = Detector(checkpoint, device=device, precision=precision), scene(*WIDE)
    eager, _, replayed = (as_arrays(detector(each)) for each in (image, scene(*WIDE, 1), image))
    assert fused_layers(detector) == [True] * 17
    assert_same_detections(eager, replayed)
    near = {"pixels": 1, "score": 0.05, "share": 0.7}
    assert_same_detections(replayed, torchvision_detections(theirs, image), **near)


def overflow_and_redo(checkpoint, device):
    """One layer's output is scaled up and the next undoes it, so only fp16 can tell."""
    weights = copy.deepcopy(checkpoint.weights)
    for name, factor in (("bn1.weight", 2e3), ("bn1.bias", 2e3), ("conv2.weight", 1 / 2e3)):
        weights[f"backbone.body.layer1.0.{name}"] *= factor
    detector = Detector(replace(checkpoint, weights=weights), device=device, precision="fp16")
    batch = detector.transform.batch(scenes(WIDE, 2))
    batch.pixels[1] *= 50

    for found in detector._engine.stream([batch, batch]):
        assert found.finite.tolist() == [True, False]
    expected = Detector(checkpoint, device=device, precision="fp32").run(batch)
    assert_same_detections(row(detector.run(batch), 1), row(expected, 1))
    return detector._engine


def test_an_overflow_that_relu_would_swallow_is_redone_wider(device, checkpoint):
    overflow_and_redo(checkpoint, device)


def test_where_relu_passes_nan_on_nothing_is_read_twice(checkpoint):
    with simulated_card(add_relu=partial(cudnn_add_relu, relu=torch.relu)):
        assert not overflow_and_redo(checkpoint, "cpu")._watch._sums


def refusing(*_):
    raise RuntimeError("unable to find an engine")


@pytest.mark.parametrize("add_relu", [refusing, lambda *args: cudnn_add_relu(*args) * 1.1])
def test_a_fusion_that_fails_or_is_wrong_is_not_used(checkpoint, add_relu):
    with simulated_card(add_relu=add_relu):
        detector = Detector(checkpoint, device="cpu", precision="fp16")
        assert fused_layers(detector) == [False] * 17
        assert len(detector(scene(*WIDE))) > 0


@pytest.mark.parametrize(("free", "batch_size"), [(1, 1), (40, 4), (10_000, 64)])
def test_the_batch_size_follows_the_memory(checkpoint, free, batch_size):
    with simulated_card(free * GIB):
        assert Detector(checkpoint, device="cpu", precision="fp32").batch_size == batch_size


def test_out_of_memory_lowers_the_batch_size_and_loses_nothing(device, tiny_twins):
    theirs, checkpoint = tiny_twins
    detector, images = Detector(checkpoint, device=device, precision="fp32"), scenes(WIDE, 5)
    passes, room = [], 4

    def allocate(_, inputs):
        passes.append(len(inputs[0]))
        if passes[-1] > room:
            raise torch.OutOfMemoryError

    detector._engine.model.backbone.fpn.layer_blocks[0].register_forward_pre_hook(allocate)
    batch = detector.transform.batch(images)
    detector.run(batch)
    room = 1  # the next failure comes in the middle of a capture
    assert_like_torchvision(theirs, images, detector.run(batch))
    assert (passes, detector.batch_size) == ([4, 1, 4, 2, 1, 1], 1)
    room = 0
    with pytest.raises(torch.OutOfMemoryError):
        detector(scene(*TALL))


def test_graphs_stay_within_their_memory(checkpoint):
    with simulated_card(3 * GIB) as card:
        detector = Detector(checkpoint, device="cpu", precision="fp32")
        for shape in (WIDE, TALL, (30, 30), WIDE):
            first, second = detector(scene(*shape)), detector(scene(*shape))
            assert_same_detections(as_arrays(first), as_arrays(second))
            assert len(card.graphs) <= 2
        assert card.captures == 4


def test_it_reads_only_a_little_ahead(checkpoint):
    with simulated_card():
        detector = Detector(checkpoint, device="cpu", precision="fp32")
        batches = iter([detector.transform.batch([scene(*WIDE)])] * 10)
        next(detector.stream(batches))
        assert 10 - len(list(batches)) == 1 + engine_module.CHUNKS_AHEAD


@pytest.mark.parametrize("kernel", ["grouped_nms", "multilevel_roi_align"])
def test_a_kernel_that_disagrees_stops_the_detector(monkeypatch, checkpoint, kernel):
    real, calls = getattr(torch.ops.rayrcnn, kernel), []

    def wrong_the_second_time(first, *rest):
        calls.append(first)
        if len(calls) == 2:
            first = first.flip(1) if torch.is_tensor(first) else [x.flip(1) for x in first]
        return real(first, *rest)

    monkeypatch.setattr(torch.ops.rayrcnn, kernel, wrong_the_second_time)
    with simulated_card(), pytest.raises(RuntimeError, match="disagrees with the CPU"):
        Detector(checkpoint, device="cpu", precision="fp32")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sound_kernels_pass_the_self_check(dtype):
    with emulated_cuda():
        check_kernels(torch.device("cpu"), dtype)


@pytest.mark.parametrize("name", PRESETS)
def test_the_whole_forward_pass_needs_no_data(name):
    """Meta tensors hold no values, so nothing can wait for one or take its shape from one."""
    with torch.device("meta"):
        plain = FasterRCNN.build(PRESETS[name], 91).eval()
        sizes = torch.empty(16, 2, dtype=torch.int64)
        batch = ImageBatch(torch.empty(16, 800, 1088, 3, dtype=torch.float16), sizes, sizes)
    source = SimpleNamespace(build=lambda: plain.to("meta"))
    model, watch = inference_model(source, torch.float16), OverflowWatch()
    apply_cudnn_fusion(model, watch)
    for layer in model.modules():
        if isinstance(layer, CudnnConv):
            layer.works, layer._swallows_nan = True, MagicMock(__contains__=lambda *_: True)

    with torch.no_grad(), stand_in_cudnn("Meta"), Recorder() as recorder:
        found = model.detect(batch)
        finite = watch.confirm(found.finite)
    assert (found.boxes.shape, found.boxes.dtype, finite.shape) == (
        (16, 100, 4),
        torch.float32,
        (16,),
    )
    made = [result for _, result in recorder.steps if torch.is_tensor(result)]
    assert all(result.is_meta for result in made)  # a host tensor would need a copy to the card


def test_threads_may_share_a_detector(device, tiny_twins):
    theirs, checkpoint = tiny_twins
    detector = Detector(checkpoint, device=device, precision="fp32")
    groups = [scenes(WIDE if seed % 3 else TALL, 1, seed) for seed in range(9)]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(detector.run, map(detector.transform.batch, groups)))
    for images, found in zip(groups, results, strict=True):
        assert_like_torchvision(theirs, images, found)
