import numpy as np
import pytest
import torch
from torchvision.models.detection.transform import GeneralizedRCNNTransform

from model import Transform
from model.transform import MEAN, STD
from tests.support.oracle import scene


@pytest.mark.parametrize("seed", range(20))
def test_matches_torchvision(seed):
    rng = np.random.default_rng(seed)
    images = [scene(*rng.integers(8, 400, 2), seed) for _ in range(2)]
    theirs, _ = GeneralizedRCNNTransform(100, 166, MEAN, STD).eval()(
        [torch.from_numpy(image).permute(2, 0, 1) / 255 for image in images]
    )
    ours = Transform(100, 166).batch(images)
    assert ours.sizes.tolist() == [list(size) for size in theirs.image_sizes]
    torch.testing.assert_close(ours.pixels.permute(0, 3, 1, 2), theirs.tensors, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("original", "resized", "canvas"),
    [
        ((289, 400), (799, 1107), (800, 1120)),
        ((1, 1), (800, 800), (800, 800)),
        ((10, 20000), (1, 1333), (32, 1344)),
    ],
)
def test_sizes(original, resized, canvas):
    batch = Transform(800, 1333).batch([np.zeros((*original, 3), np.uint8)], torch.bfloat16)
    assert batch.sizes.tolist() == [list(resized)]
    assert batch.pixels.shape == (1, *canvas, 3)
    assert batch.pixels.dtype == torch.bfloat16
