"""Images per second of one training step: ours, and torchvision's model in a plain loop.

    python -m benchmarks.train_step [--device cuda] [--preset NAME] [--batch-size N] ...

Both start from the same weights and images, train the same layers with frozen BatchNorm, and
use AdamW. Decoding is left out. The contenders take turns, and each one's median step counts.
"""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any

import numpy as np
import torch
import typer
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

from model import (
    PRESETS,
    Checkpoint,
    Learner,
    Recipe,
    Targets,
    Transform,
    initial_checkpoint,
    keep_freed_memory,
)
from tests.support.oracle import scene, torchvision_model

OBJECTS, CLASSES, LEARNING_RATE = 12, 3, 1e-5
Step = Callable[[], object]


def measure(
    device: str = "cpu",
    preset: str = "fasterrcnn_resnet18_fpn",
    height: int = 480,
    width: int = 640,
    batch_size: int = 2,
    steps: int = 5,
    autocast: bool = True,
) -> dict[str, float]:
    """Images per second by contender. Without `autocast`, torchvision runs in fp32 only."""
    sized = replace(PRESETS[preset], min_size=min(height, width), max_size=max(height, width))
    start = initial_checkpoint(sized, "abc", range(1, CLASSES + 1), source="random")
    images = [scene(height, width, seed) for seed in range(batch_size)]
    generator = torch.Generator().manual_seed(0)
    corners, sides = torch.rand(2, batch_size, OBJECTS, 2, generator=generator) * sized.min_size
    boxes = torch.cat([corners * 0.7, corners * 0.7 + sides * 0.25 + 16], -1)
    classes = torch.randint(1, CLASSES + 1, boxes.shape[:2], generator=generator)
    targets = Targets(boxes, classes, torch.arange(batch_size))

    learner = Learner(start, Recipe(learning_rate=LEARNING_RATE, steps=10**6), device=device)
    trained = {name for name, p in learner.model.named_parameters() if p.requires_grad}
    contenders = {"rayrcnn": _our_step(learner, images, targets)}
    for name, half in (("fp32", False), ("autocast", True))[: 1 + autocast]:
        step = _their_step(start, trained, images, targets, device, half=half)
        contenders[f"torchvision {name}"] = step

    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    burst = 5 if device.startswith("cuda") else 1  # so that the host may run ahead of a GPU
    for _ in range(1 + steps):
        for name, step in contenders.items():
            began = time.perf_counter()
            for _ in range(burst):
                step()
            torch.get_device_module(device).synchronize()
            seconds[name].append((time.perf_counter() - began) / burst)
    return {name: batch_size / statistics.median(times[1:]) for name, times in seconds.items()}


def _our_step(learner: Learner, images: list[np.ndarray], targets: Targets) -> Step:
    preset = learner.start.preset
    batch = Transform(preset.min_size, preset.max_size).batch(images).to(learner.device)
    shares = torch.full([len(images)], 1 / len(images))
    *labels, shares = (part.to(learner.device) for part in (*targets, shares))
    return lambda: learner.step(batch, Targets(*labels), shares)


def _their_step(
    start: Checkpoint,
    trained: set[str],
    images: list[np.ndarray],
    targets: Targets,
    device: str,
    *,
    half: bool,
) -> Step:
    model = torchvision_model(start.preset.name, CLASSES + 1).train()
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.BatchNorm2d):
            layer.eval()
            if f"{name}.weight" not in trained:
                model.set_submodule(name, FrozenBatchNorm2d(layer.num_features))
    model.load_state_dict(start.weights)
    model.transform.min_size = (start.preset.min_size,)
    model.transform.max_size = start.preset.max_size
    for counts in (model.rpn._pre_nms_top_n, model.rpn._post_nms_top_n):
        counts["training"] = start.preset.rpn_training_proposals
    model.roi_heads.fg_bg_sampler.batch_size_per_image = start.preset.head_samples
    for name, parameter in model.to(device).named_parameters():
        parameter.requires_grad_(name in trained)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], LEARNING_RATE)
    pixels = [torch.from_numpy(image).permute(2, 0, 1).to(device) / 255 for image in images]
    truths = [
        {"boxes": boxes.to(device), "labels": classes.to(device)}
        for boxes, classes in zip(targets.boxes, targets.classes, strict=True)
    ]

    def step() -> None:
        with torch.autocast(torch.device(device).type, torch.bfloat16, enabled=half):
            loss = sum(model(pixels, truths).values())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


@wraps(measure)  # which gives it the same options
def main(**options: Any) -> None:
    rates = measure(**options)
    print(", ".join(f"{name} {value}" for name, value in options.items()))
    for name, rate in rates.items():
        print(f"{name:22}{rate:8.3f} images/s  rayrcnn is {rates['rayrcnn'] / rate:.2f}x")


if __name__ == "__main__":
    keep_freed_memory()  # as in a training worker; here it helps every contender
    typer.run(main)
