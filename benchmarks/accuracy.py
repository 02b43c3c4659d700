"""COCO AP at each precision, and how many of torchvision's boxes fp32 reproduces.

python -m benchmarks.accuracy DATASET WEIGHTS [--labels A,B] [--split val]
"""

import numpy as np
import typer

from model import Checkpoint, Detector, decode_image
from pipeline import storage, weights
from pipeline.datasets import open_dataset
from pipeline.metrics import Predictions, coco_metrics
from tests.support.oracle import has_twin, torchvision_detections, torchvision_model


def main(
    dataset: str,
    checkpoint: str,
    labels: str | None = None,
    split: str = "val",
    precisions: str = "fp32,bf16,fp16,int8",
    twins: int = 10,
) -> None:
    loaded = weights.load(checkpoint, labels=labels)
    truth = open_dataset(dataset).read(split)
    images = [decode_image(storage.read(address)) for address in truth.images]

    print(f"| {len(images)} images | AP | AP50 |\n|---|---|---|")
    for precision in precisions.split(","):
        detector = Detector(loaded, precision=precision)
        rows = []
        for index, image in enumerate(images):
            found = detector.run(detector.transform.batch([image], detector.input_dtype))
            count = int(found.counts[0])
            rows.append([np.full(count, index), *(part[0, :count] for part in found[:3])])
        columns = map(np.concatenate, zip(*rows, strict=True))
        metrics = coco_metrics(truth, Predictions(*columns, loaded.labels))
        print(f"| {precision} | {100 * metrics.ap:.2f} | {100 * metrics.ap50:.2f} |", flush=True)
    if twins:
        print_twins(loaded, images[:twins])


def print_twins(checkpoint: Checkpoint, images: list[np.ndarray]) -> None:
    preset = checkpoint.preset
    theirs = torchvision_model(preset.name, len(checkpoint.labels) + 1).eval()
    theirs.load_state_dict(checkpoint.weights)
    theirs.transform.min_size, theirs.transform.max_size = (preset.min_size,), preset.max_size
    detector, paired = Detector(checkpoint, precision="fp32"), []
    for image in images:
        found = detector.run(detector.transform.batch([image]))
        ours = [part[0, : found.counts[0]] for part in found[:3]]
        expected = torchvision_detections(theirs, image)
        paired += [*has_twin(ours, expected), *has_twin(expected, ours)]
    print(f"\n{sum(paired)} of {len(paired)} boxes, ours and torchvision's, have a twin.")


if __name__ == "__main__":
    typer.run(main)
