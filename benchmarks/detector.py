"""`model.Detector` beside torchvision's model, from JPEG bytes to boxes, in one process.

    python -m benchmarks.detector PHOTOS [--count N]

Every preset has 91 classes and random weights scaled to behave like trained ones. The two take
turns on each photo, with every core, after one photo to warm up.
"""

import io
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import typer
from PIL import Image

from model import PRESETS, Detector
from tests.support.oracle import small_twins, torchvision_detections

SIZES = {"12 MP": (4000, 3000), "50 MP": (8160, 6120), "thumbnail": (160, 120)}
LIGHT = "fasterrcnn_mobilenet_v3_large_320_fpn"  # the preset on which decoding shows most


def compare(name: str, jpegs: list[bytes], threshold: float = 0.05) -> tuple[float, float]:
    """Seconds per photo: ours, and torchvision's."""
    preset = PRESETS[name]
    theirs, checkpoint = small_twins(
        name, 91, min_size=preset.min_size, max_size=preset.max_size, proposals=preset.rpn_proposals
    )
    theirs.roi_heads.score_thresh = threshold

    def torchvision(jpeg: bytes) -> object:
        return torchvision_detections(theirs, np.array(Image.open(io.BytesIO(jpeg)).convert("RGB")))

    both = (Detector(checkpoint, device="cpu", score_threshold=threshold), torchvision)
    seconds = np.array([[timed(detect, jpeg) for detect in both] for jpeg in [jpegs[-1], *jpegs]])
    return tuple(seconds[1:].mean(0))


def timed(function: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began


def resized(jpeg: bytes, size: tuple[int, int]) -> bytes:
    buffer = io.BytesIO()
    Image.open(io.BytesIO(jpeg)).resize(size).save(buffer, "JPEG", quality=92)
    return buffer.getvalue()


def peak_gflops() -> float:
    square = torch.randn(3072, 3072)
    return 2 * len(square) ** 3 / min(timed(torch.mm, square, square) for _ in range(5)) / 1e9


def main(photos: Path, count: int = 3) -> None:
    jpegs = [path.read_bytes() for path in sorted(photos.iterdir())[:count]]
    cases = {name: (name, jpegs) for name in PRESETS}
    cases[f"{LIGHT}, threshold 0.001"] = (LIGHT, jpegs, 0.001)
    cases["fasterrcnn_resnet18_fpn, threshold 0.001"] = ("fasterrcnn_resnet18_fpn", jpegs, 0.001)
    for label, size in SIZES.items():
        cases[f"{LIGHT}, {label}"] = (LIGHT, [resized(jpeg, size) for jpeg in jpegs])

    print(f"fp32 matrix products reach {peak_gflops():.0f} GFLOP/s here.\n")
    print("| | rayrcnn, s | torchvision, s | Ratio |\n|---|---|---|---|")
    for label, case in cases.items():
        ours, theirs = compare(*case)
        print(f"| {label} | {ours:.3f} | {theirs:.3f} | {theirs / ours:.1f}x |", flush=True)


if __name__ == "__main__":
    typer.run(main)
