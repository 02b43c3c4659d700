"""COCO AP at each precision, and how many of torchvision's boxes fp32 reproduces.

    python -m benchmarks.accuracy DATASET WEIGHTS [--labels A,B] [--split val]

A CPU that is slow at half precision emulates it: weights and activations are rounded as they
would be, and the products are summed in fp32, as the hardware does.
"""

import numpy as np
import torch
import typer
from torch import Tensor, nn

from model import Checkpoint, Detector, choose_precision, decode_image
from model.cpu.engine import fastest_conv
from model.engine import inference_model
from model.speedups.fusion import apply_backend
from pipeline import storage, weights
from pipeline.datasets import open_dataset
from pipeline.metrics import Predictions, coco_metrics
from tests.support.oracle import has_twin, torchvision_detections, torchvision_model


class Emulated(nn.Module):
    def __init__(self, in_fp32: nn.Module) -> None:
        super().__init__()
        self.in_fp32 = in_fp32

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.in_fp32(*(x.float() for x in inputs)).to(inputs[0].dtype)


def detector_for(checkpoint: Checkpoint, precision: str) -> Detector:
    detector = Detector(checkpoint, precision=precision)
    native = detector.device.type == "cuda" or precision == choose_precision("auto")
    if detector.input_dtype != torch.float32 and not native:
        model = detector._engine.model = inference_model(checkpoint, detector.input_dtype)
        apply_backend(model, lambda fused: Emulated(fastest_conv(fused.float())))
        for index, layer in enumerate(head := model.roi_heads.box_head):
            if isinstance(layer, nn.Linear):
                head[index] = Emulated(layer.float())
    return detector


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
        detector = detector_for(loaded, precision)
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
