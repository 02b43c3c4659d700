import io
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image

import model
from benchmarks.trivial import TrivialDetector
from pipeline import DetectStage, PreprocessStage, UsageError
from tests.support.buckets import photo
from tests.support.oracle import scene, small_twins


def encoded(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def test_the_stages_give_what_the_detector_gives_each_image_alone():
    detector = model.Detector(small_twins("fasterrcnn_resnet18_fpn")[1], precision="fp32")
    files = [encoded(scene(*size)) for size in [(90, 120), (120, 90), (91, 120)]] + [b"bad"]
    rows = PreprocessStage(128, 192, precision="fp32")({"id": np.arange(4), "bytes": files})
    rows = DetectStage(detector)(rows).sort_by("id").to_pylist()
    assert [row["status"] for row in rows] == ["ok", "ok", "ok", "failed"]
    for row, file in zip(rows[:3], files, strict=False):
        alone = detector(file)
        assert row["num_detections"] == len(alone) > 0
        boxes = [[box[side] for side in ("x1", "y1", "x2", "y2")] for box in row["detections"]]
        np.testing.assert_allclose(boxes, alone.boxes, atol=1e-3)
        assert [box["label"] for box in row["detections"]] == alone.labels


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_a_batch_is_one_canvas_in_the_detectors_dtype(precision):
    files = [photo(number) for number in range(30)]
    files[4] = files[4][:-30]  # its header is sound, so it leaves a hole among its canvas
    rows = PreprocessStage(32, 64, precision=precision, threads=2)({"bytes": files, "n": range(30)})
    detector = TrivialDetector(32, 64)
    detector.input_dtype = model.input_dtype(precision)
    rows = pa.concat_tables([rows[:7], rows[7:]])  # Ray may cut and join blocks anywhere
    batches = list(DetectStage(detector)._batches(rows))
    assert max(len(batch.pixels) for batch in batches) == detector.batch_size

    order = [n for n in rows["n"].to_pylist() if n != 4]
    for number, pixels in zip(order, (p for batch in batches for p in batch.pixels), strict=True):
        alone = detector.transform.batch([model.decode_image(files[number])], detector.input_dtype)
        assert torch.equal(pixels, alone.pixels[0])


def test_extreme_shapes_are_ok():
    files = [encoded(np.zeros((*size, 3), np.uint8)) for size in [(1, 1), (10, 20000)]]
    rows = DetectStage(TrivialDetector(32, 64))(PreprocessStage(32, 64)({"bytes": files}))
    assert rows.select(["status", "width"]).to_pydict() == {
        "status": ["ok"] * 2,
        "width": [1, 20000],
    }


def test_stages_of_different_sizes_are_refused():
    with pytest.raises(UsageError, match="min_size=32, max_size=64"):
        DetectStage(TrivialDetector(32, 64))(PreprocessStage(48, 64)({"bytes": [photo(1)]}))


def test_the_stages_need_no_ray_or_s3fs():
    script = "import sys; sys.modules.update(ray=None, s3fs=None, pycocotools=None)\n"
    script += "from pipeline import DetectStage, PreprocessStage"
    subprocess.run([sys.executable, "-c", script], check=True)
