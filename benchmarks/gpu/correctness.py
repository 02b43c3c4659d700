"""The GPU's tests, and its answers beside torchvision's."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks.gpu.bench import Bench, show
from model import Detector, decode_image
from tests.support.oracle import as_arrays, has_twin, torchvision_detections

ROOT = Path(__file__).resolve().parents[2]
PYTEST = (sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "gpu")


def tests(bench: Bench) -> None:
    subprocess.run([*PYTEST, "tests/kernels", "tests/model/gpu"], cwd=ROOT, check=True, timeout=120)


def sanitizer(bench: Bench) -> None:
    if not (bench.on_gpu and shutil.which("compute-sanitizer")):
        print("  skipped: needs a GPU and compute-sanitizer")
        return
    options = ["--error-exitcode", "1", "--report-api-errors", "no"]
    options += ["--kernel-name", "kns=survivors", "--kernel-name", "kns=roi_align"]
    chosen = ["tests/kernels", "-k", "greedy or gradients or finite"]
    exact_bounds = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    for tool in ("memcheck", "racecheck"):
        command = ["compute-sanitizer", "--tool", tool, *options, *PYTEST, *chosen]
        subprocess.run(command, cwd=ROOT, env=exact_bounds, check=True, timeout=60)


def agreement(bench: Bench) -> None:
    """The oracle runs on the CPU, where its answers do not depend on TF32."""
    ours = Detector(bench.checkpoint, device=bench.device, precision="fp32")
    theirs, twins = bench.torchvision().cpu(), []
    for path in bench.photos[: bench.images]:
        image = bench.decoded[path]
        found, expected = as_arrays(ours(image)), torchvision_detections(theirs, image)
        twins += [*has_twin(found, expected), *has_twin(expected, found)]
    share = float(np.mean(twins))
    show(f"fp32 boxes with a twin in torchvision's, of {len(twins)}", 100 * share, "%", "target 99")
    if not share >= 0.99:
        raise AssertionError("fp32 differs from torchvision")


def accuracy(bench: Bench) -> None:
    from pipeline.datasets import open_dataset
    from pipeline.metrics import Predictions, coco_metrics

    source = open_dataset(str(bench.dataset))
    dataset = source.read(source.default_split("val"))
    images = [decode_image(Path(address).read_bytes()) for address in dataset.images]
    position = {label: n for n, label in enumerate(bench.checkpoint.labels, 1)}
    exact, points = Detector(bench.checkpoint, device=bench.device, precision="fp32"), []
    for detector in (exact, bench.detector):
        found = [detector(image) for image in images]
        predictions = Predictions(
            np.repeat(np.arange(len(found)), [len(each) for each in found]),
            np.concatenate([each.boxes for each in found]),
            np.concatenate([each.scores for each in found]),
            np.array([position[label] for each in found for label in each.labels]),
            bench.checkpoint.labels,
        )
        points.append(100 * coco_metrics(dataset, predictions).ap)
    show("COCO AP in fp32", points[0], "points")
    show(f"COCO AP by default, in {bench.detector.precision}", points[1], "points", "within 0.5")
    if points[1] < points[0] - 0.5:
        raise AssertionError("the default precision loses accuracy")
