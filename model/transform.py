"""From decoded images to the padded, normalized batch that the network sees."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)
CANVAS_MULTIPLE = 32


class ImageBatch(NamedTuple):
    pixels: Tensor  # [B, H, W, 3], normalized, zeros to the bottom and right
    sizes: Tensor  # [B, 2] height and width after resizing
    original_sizes: Tensor  # [B, 2]

    def to(self, device: torch.device | str) -> "ImageBatch":
        return ImageBatch(*(part.to(device) for part in self))

    def select(self, images: list[int] | slice | Tensor) -> "ImageBatch":
        return ImageBatch(*(part[images] for part in self))

    def to_original(self, boxes: Tensor) -> Tensor:
        """Map [B, N, 4] boxes from the canvas back to each original image."""
        ratios = self.original_sizes.float() / self.sizes.float()
        return boxes * ratios.flip(1).repeat(1, 2)[:, None]


@dataclass(frozen=True)
class Transform:
    """torchvision's rule: the short side becomes `min_size`, unless the long passes `max_size`."""

    min_size: int
    max_size: int

    def resized(self, height: int, width: int) -> tuple[int, int]:
        scale = min(self.min_size / min(height, width), self.max_size / max(height, width))
        return max(1, int(height * scale)), max(1, int(width * scale))

    def canvas(self, height: int, width: int) -> tuple[int, int]:
        rows, columns = self.resized(height, width)
        return rows + -rows % CANVAS_MULTIPLE, columns + -columns % CANVAS_MULTIPLE

    def batch(
        self,
        images: Sequence[np.ndarray],
        dtype: torch.dtype = torch.float32,
        *,
        out: Tensor | None = None,
    ) -> ImageBatch:
        """Stack uint8 [h, w, 3] images on the smallest canvas that holds them all.

        Padding reaches the features, so for detection pass images of one `canvas`.
        """
        originals = [image.shape[:2] for image in images]
        sizes = [self.resized(*original) for original in originals]
        height, width = np.max([self.canvas(*original) for original in originals], axis=0)
        shape = len(images), height, width, 3
        pixels = torch.empty(shape, dtype=dtype) if out is None else out.view(shape)
        for canvas, image, (rows, columns) in zip(pixels, images, sizes, strict=True):
            _normalize(_resize(image, rows, columns), out=canvas[:rows, :columns])
            canvas[rows:] = 0
            canvas[:, columns:] = 0
        return ImageBatch(pixels, torch.tensor(sizes), torch.tensor(originals))


def _resize(image: np.ndarray, rows: int, columns: int) -> Tensor:
    """Bilinear without antialiasing, one axis at a time, from uint8 to float.

    An output row reads two input rows, so most of a large photo is never converted to float.
    """
    taps, weights = _taps(image.shape[0], rows)
    above, below = (torch.from_numpy(image[tap.numpy()]).float() for tap in taps.T)
    strip = above.lerp_(below, weights[:, 1, None, None])  # [rows, w, 3]
    taps, weights = _taps(image.shape[1], columns)
    by_column = strip.transpose(0, 1).reshape(-1, rows * 3)
    resized = F.embedding_bag(taps, by_column, per_sample_weights=weights, mode="sum")
    return resized.view(columns, rows, 3).transpose(0, 1)


def _taps(source: int, target: int) -> tuple[Tensor, Tensor]:
    """The two inputs that each output blends, and their weights: both [target, 2]."""
    # Rounded where torch's own resize rounds: the step, then a fused multiply-add.
    step = float(np.float32(source / target))
    centres = ((torch.arange(target).double() + 0.5) * step - 0.5).float().clamp(0, source - 1)
    first, share = centres.long(), centres.frac()
    second = (first + 1).clamp(max=source - 1)
    return torch.stack([first, second], 1), torch.stack([1 - share, share], 1)


def _normalize(image: Tensor, *, out: Tensor) -> None:
    # Whole rows at a time: broadcasting over three channels would not be vectorized.
    mean, std = (torch.tensor(values).repeat(image.shape[1]) for values in (MEAN, STD))
    torch.addcmul(-mean / std, image.flatten(1), 1 / (255 * std), out=out.flatten(1))
