"""torchvision's ONNX export under OpenVINO, in a plain loop with no Ray and no tables.

Needs `pip install -e '.[peers]'`.
"""

import io
import os
import warnings
from pathlib import Path

import numpy as np
import typer
from PIL import Image

NO_TELEMETRY = {"CI": "true", "NNCF_CI": "1"}  # OpenVINO and NNCF report their use otherwise
CALIBRATION_PHOTOS = 4


def export(weights: Path, preset: str, photos: list[Path], folder: Path) -> dict[str, Path]:
    """Write the model for any image size, as it is and with OpenVINO's own int8. Takes minutes."""
    paths = {"default": folder / "default.xml", "int8": folder / "int8.xml"}
    if all(path.exists() for path in paths.values()):
        return paths

    os.environ.update(NO_TELEMETRY)
    import nncf
    import openvino
    import torch

    from model import load_checkpoint
    from tests.support.oracle import torchvision_model

    checkpoint = load_checkpoint(weights, preset=preset)
    theirs = torchvision_model(preset, len(checkpoint.labels) + 1).eval()
    theirs.load_state_dict(checkpoint.weights)
    samples = [read(photo) for photo in photos[:CALIBRATION_PHOTOS]]
    onnx = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            theirs,
            ([torch.from_numpy(samples[0])],),
            onnx,
            input_names=["image"],
            dynamic_axes={"image": [1, 2]},
            opset_version=17,
            dynamo=False,
        )
    network = openvino.Core().read_model(onnx.getvalue())
    openvino.save_model(network, paths["default"], compress_to_fp16=False)
    network = openvino.Core().read_model(paths["default"])  # without the nodes that NNCF trips on
    # Coordinates do not survive 8 bits, so only the layers are quantized.
    layers = ("/backbone/", "/rpn/head/", "/box_head/")
    names = (op.get_friendly_name() for op in network.get_ops())
    others = [name for name in names if not any(part in name for part in layers)]
    quantized = nncf.quantize(
        network,
        nncf.Dataset(samples),
        subset_size=len(samples),
        preset=nncf.QuantizationPreset.MIXED,
        ignored_scope=nncf.IgnoredScope(names=others, validate=False),
    )
    openvino.save_model(quantized, paths["int8"], compress_to_fp16=False)
    return paths


def read(photo: Path) -> np.ndarray:
    return np.asarray(Image.open(photo).convert("RGB")).transpose(2, 0, 1) / np.float32(255)


def main(photos: Path, network: Path) -> None:
    os.environ.update(NO_TELEMETRY)
    import openvino

    detect = openvino.compile_model(network, "CPU")
    print(sum(len(detect(read(photo))[0]) for photo in sorted(photos.iterdir())), "detections")


if __name__ == "__main__":
    typer.run(main)
