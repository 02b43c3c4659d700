"""`model.Detector` beside torchvision's model, from JPEG bytes to boxes, in one process.

    python -m benchmarks.detector PHOTOS [--count N]

Every preset has 91 classes and random weights scaled to behave like trained ones. The two take
turns on each photo, with every core, after one round to warm up.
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
from model.cpu.onednn import OneDnnConv, supports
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
    seconds = np.array([[timed(detect, jpeg) for detect in both] for jpeg in 2 * jpegs])
    return tuple(seconds[len(jpegs) :].mean(0))


def timed(function: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began


def resized(jpeg: bytes, size: tuple[int, int]) -> bytes:
    buffer = io.BytesIO()
    Image.open(io.BytesIO(jpeg)).resize(size).save(buffer, "JPEG", quality=92)
    return buffer.getvalue()


def peak_gflops(dtype: torch.dtype) -> float:
    """Of a large 3×3 convolution, which is what oneDNN does best."""
    conv = OneDnnConv(torch.nn.Conv2d(256, 256, 3, padding=1, dtype=dtype), relu=False)
    x = torch.randn(1, 200, 272, 256, dtype=dtype).permute(0, 3, 1, 2)
    with torch.inference_mode():
        return 2 * 9 * 256 * x.numel() / min(timed(conv, x) for _ in range(6)) / 1e9


def main(photos: Path, count: int = 3) -> None:
    jpegs = [path.read_bytes() for path in sorted(photos.iterdir())[:count]]
    cases = {name: (name, jpegs) for name in PRESETS}
    cases[f"{LIGHT}, threshold 0.001"] = (LIGHT, jpegs, 0.001)
    cases["fasterrcnn_resnet18_fpn, threshold 0.001"] = ("fasterrcnn_resnet18_fpn", jpegs, 0.001)
    for label, size in SIZES.items():
        cases[f"{LIGHT}, {label}"] = (LIGHT, [resized(jpeg, size) for jpeg in jpegs])

    for dtype in filter(supports, (torch.float32, torch.bfloat16)):
        print(f"Peak in {dtype}: {peak_gflops(dtype):.0f} GFLOP/s")
    print("\n| | rayrcnn, s | torchvision, s | Ratio |\n|---|---|---|---|")
    for label, case in cases.items():
        ours, theirs = compare(*case)
        print(f"| {label} | {ours:.3f} | {theirs:.3f} | {theirs / ours:.1f}x |", flush=True)


if __name__ == "__main__":
    typer.run(main)
