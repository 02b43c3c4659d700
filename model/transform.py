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
_STRIP = 40  # rows that stay in the cache while they are transposed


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
            canvas[:rows, :columns] = _resize_and_normalize(image, rows, columns)
            canvas[rows:] = 0
            canvas[:, columns:] = 0
        return ImageBatch(pixels, torch.tensor(sizes), torch.tensor(originals))


def _resize_and_normalize(image: np.ndarray, rows: int, columns: int) -> Tensor:
    """Bilinear without antialiasing, one axis at a time, from uint8 to float.

    Blending columns takes two transpositions, so it is done while there are fewest rows.
    """
    lines = image.reshape(len(image), -1)
    taps, weights = _taps(len(image), rows)
    if rows <= len(image):  # most of a large photo is never converted to float
        above, below = (torch.from_numpy(lines[tap.numpy()]).float() for tap in taps.T)
        resized = _blend_columns(above.lerp_(below, weights[:, 1:]).numpy(), columns)
    else:
        wide = _blend_columns(lines, columns)
        resized = F.embedding_bag(taps, wide, per_sample_weights=weights, mode="sum")
    return resized.view(rows, columns, 3)


def _blend_columns(lines: np.ndarray, columns: int) -> Tensor:
    """From [h, w * 3] to a normalized [h, columns * 3]."""
    taps, weights = _taps(lines.shape[1] // 3, columns)
    mean, std = torch.tensor([MEAN, STD])
    taps = (taps[:, None] * 3 + torch.arange(3)[:, None]).view(-1, 2)
    weights = (weights[:, None] / (255 * std[:, None])).view(-1, 2)
    result = np.empty((len(lines), columns * 3), np.float32)
    for top in range(0, len(lines), _STRIP):
        strip = torch.from_numpy(np.ascontiguousarray(lines[top : top + _STRIP].T, np.float32))
        blended = F.embedding_bag(taps, strip, per_sample_weights=weights, mode="sum")
        result[top : top + _STRIP] = blended.numpy().T
    return torch.from_numpy(result).sub_((mean / std).repeat(columns))


def _taps(source: int, target: int) -> tuple[Tensor, Tensor]:
    """The two inputs that each output blends, and their weights: both [target, 2]."""
    # Rounded where torch's own resize rounds: the step, then a fused multiply-add.
    step = float(np.float32(source / target))
    centres = ((torch.arange(target).double() + 0.5) * step - 0.5).float().clamp(0, source - 1)
    first, share = centres.long(), centres.frac()
    second = (first + 1).clamp(max=source - 1)
    return torch.stack([first, second], 1), torch.stack([1 - share, share], 1)
