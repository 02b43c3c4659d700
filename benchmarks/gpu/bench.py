"""What the sections share: the model, the photos, a clock and a way to print."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch
from torch import nn

from model import Checkpoint, Detector, Transform, decode_image
from tests.support.oracle import torchvision_model


@dataclass(kw_only=True)
class Bench:
    checkpoint: Checkpoint
    device: str
    photos: list[Path]
    dataset: Path
    images: int  # in a batch for the operators
    seconds: float  # spent on one figure
    compile: bool

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"

    @cached_property
    def transform(self) -> Transform:
        return Transform(self.checkpoint.preset.min_size, self.checkpoint.preset.max_size)

    @cached_property
    def detector(self) -> Detector:
        return Detector(self.checkpoint, device=self.device)

    @cached_property
    def decoded(self) -> dict[Path, np.ndarray]:
        return {path: decode_image(path.read_bytes()) for path in self.photos}

    @cached_property
    def alike(self) -> list[Path]:
        """The photos of the commonest canvas, which every contender can batch without waste."""
        by_canvas = defaultdict(list)
        for path, image in self.decoded.items():
            by_canvas[self.transform.canvas(*image.shape[:2])].append(path)
        return max(by_canvas.values(), key=len)

    def sample(self, count: int) -> list[np.ndarray]:
        return [self.decoded[path] for path in islice(cycle(self.alike), count)]

    def torchvision(self) -> nn.Module:
        preset = self.checkpoint.preset
        model = torchvision_model(preset.name, len(self.checkpoint.labels) + 1)
        model.load_state_dict(self.checkpoint.weights)
        model.transform.min_size, model.transform.max_size = (preset.min_size,), preset.max_size
        model.rpn._post_nms_top_n["testing"] = preset.rpn_proposals
        return model.eval().requires_grad_(False).to(self.device)

    def time(self, work: Callable[[], object]) -> float:
        """The median seconds of `work`, after two calls: one warms it up and one captures it."""
        times: list[float] = []
        while len(times) < 3 or sum(times[2:]) < self.seconds:
            start = time.perf_counter()
            work()
            torch.get_device_module(self.device).synchronize()
            times.append(time.perf_counter() - start)
        return statistics.median(times[2:])


def show(name: str, value: float, unit: str, remark: str = "") -> None:
    print(f"  {name:56}{value:10.2f} {unit:9}{remark}".rstrip(), flush=True)
