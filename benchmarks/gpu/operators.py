"""The kernels beside torchvision's, on what a real forward pass hands them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torchvision
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import kernels
from benchmarks.gpu.bench import Bench, show


class _Calls(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.arguments: list[tuple[Any, ...]] = []

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None):
        if operator.namespace == "rayrcnn":
            self.arguments.append(args)
        return operator(*args, **(kwargs or {}))


def operators(bench: Bench) -> None:
    model = bench.checkpoint.build().requires_grad_(False).to(bench.device)
    batch = bench.transform.batch(bench.sample(bench.images)).to(bench.device)
    with _Calls() as calls:
        model.detect(batch)
    proposing, (maps, rois, *_), final = calls.arguments

    for name, arguments in (("RPN", proposing), ("per-class", final)):
        ours = partial(kernels.grouped_nms, *arguments)
        _compare(bench, f"{name} NMS, {bench.images} images", ours, _their_nms(*arguments), 5)

    boxes = rois[:, 1:].unflatten(0, (bench.images, -1))
    their_pooler = torchvision.ops.MultiScaleRoIAlign(list(map(str, range(len(maps)))), 7, 2)
    for dtype in (torch.float32, torch.float16)[: 1 + bench.on_gpu]:
        # Each gets the memory layout that it is fastest on.
        our_maps, their_maps = (
            [each.to(dtype, memory_format=layout, copy=True).requires_grad_() for each in maps]
            for layout in (torch.channels_last, torch.contiguous_format)
        )
        ours = partial(model.roi_heads.pooler, our_maps, boxes)
        named = {str(level): each for level, each in enumerate(their_maps)}
        theirs = partial(their_pooler, named, list(boxes), batch.sizes.tolist())
        theirs = torch.autocast(bench.device, enabled=dtype != torch.float32)(theirs)
        name = f"RoIAlign, {bench.images}×{boxes.shape[1]}, {str(dtype).removeprefix('torch.')}"
        with torch.no_grad():
            _compare(bench, f"{name}, forward", ours, theirs, 5)
        backward = _backward(ours(), our_maps), _backward(theirs(), their_maps)
        _compare(bench, f"{name}, backward", *backward, 2)

    # The public functions, with the same arguments for both, on the first image.
    boxes, scores, groups = (part[0, proposing[1][0].isfinite()] for part in proposing[:3])
    feature, rois = maps[0][:1].contiguous(), rois[rois[:, 0] == 0]
    scale = model.roi_heads.pooler.scales[0]
    for name, detail, arguments in (
        ("nms", f"{len(boxes)} boxes", (boxes, scores, 0.7)),
        ("batched_nms", f"{len(boxes)} boxes", (boxes, scores, groups, 0.7)),
        ("roi_align", f"{len(rois)} boxes, 2×2 samples", (feature, rois, 7, scale, 2)),
        ("roi_align", f"{len(rois)} boxes, adaptive", (feature, rois, 7, scale)),
    ):
        pair = (partial(getattr(home, name), *arguments) for home in (kernels, torchvision.ops))
        _compare(bench, f"kernels.{name}, {detail}", *pair)


def _their_nms(
    boxes: Tensor, scores: Tensor, groups: Tensor, threshold: float, max_kept: int
) -> Callable[[], object]:
    images = zip(boxes, scores, groups, scores.isfinite(), strict=True)
    inputs = [[part[present] for part in parts] for *parts, present in images]
    return lambda: [torchvision.ops.batched_nms(*each, threshold)[:max_kept] for each in inputs]


def _backward(pooled: Tensor, maps: list[Tensor]) -> Callable[[], object]:
    grad = torch.ones_like(pooled)
    return lambda: torch.autograd.grad(pooled, maps, grad, retain_graph=True, allow_unused=True)


def _compare(
    bench: Bench, name: str, ours: Callable[[], object], theirs: Callable[[], object], goal: int = 0
) -> None:
    our_time, their_time = bench.time(ours), bench.time(theirs)
    remark = f"torchvision {their_time * 1e3:.2f} ms: {their_time / our_time:.1f}x"
    show(name, our_time * 1e3, "ms", remark + (f" (target {goal}x)" * (goal and bench.on_gpu)))
