"""Move channels-last maps into and out of Winograd's tiled form, a cache-sized strip at a time.

Each transform is a small matrix applied down the rows and then along the columns of every tile.
Either pass is a weighted gather of pixels, which `embedding_bag` does, summing in fp32.

Shapes:
    m  outputs along a tile's side
    n  m + 2, inputs along its side
    L  lines in a strip, each one row of tiles of one image
    T  tiles in a strip
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.polynomial import polynomial
from torch import Tensor
from torch.nn import functional as F

STRIP_TILES = 192  # enough for an efficient matrix product, few enough to stay in the cache

# By m: points that amplify rounding little. Up to m = 4 their transforms are exact in bf16.
POINTS = {
    2: (0, 1, -1),
    4: (0, 0.625, -0.625, 1.5, -1.5),
    6: (0, 1, -1, 2, -2, 0.5, -0.5),
    7: (0, 1, -1, 2, -2, 0.5, -0.5, -0.25),
}


@dataclass(frozen=True, eq=False)
class TileMatrix:
    """Maps a window of pixels to `n` tile values, or back by its transpose."""

    values: Tensor  # [n, window]
    step: int  # m, pixels from one window to the next
    margin: int  # pixels by which the first window starts before the map


class Algorithm(NamedTuple):
    """F(m×m, 3×3): `outputs.T @ ((filters @ g) * (inputs @ d))` correlates `d` with `g`."""

    inputs: TileMatrix
    filters: Tensor  # [n*n, 9], for both axes at once, in fp32
    outputs: TileMatrix
    ones: Tensor  # [n*n], a tile that comes back as all ones, in fp32


class Strip(NamedTuple):
    images: slice
    rows: range  # from a multiple of m


@cache
@torch.inference_mode(False)
def algorithm(m: int, dtype: torch.dtype) -> Algorithm:
    """Toom-Cook: evaluate both polynomials at `POINTS` and infinity, multiply, interpolate."""

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([polynomial.polyvander(POINTS[m], terms - 1), np.eye(terms)[-1]])

    # Each row of the interpolation is made monic, which keeps it short. The filters make up for it.
    interpolation = np.linalg.inv(evaluation(m + 2)).T
    leading = np.append(interpolation[:-1, -2], 1)[:, None]
    filters, ones = evaluation(3) * leading, np.linalg.pinv(evaluation(m).T).sum(1)
    inputs = (interpolation / leading).round(10)
    return Algorithm(
        TileMatrix(torch.tensor(inputs, dtype=dtype), step=m, margin=1),
        torch.tensor(np.kron(filters, filters), dtype=torch.float32),
        TileMatrix(torch.tensor(evaluation(m), dtype=dtype), step=m, margin=0),
        torch.tensor(np.kron(ones, ones), dtype=torch.float32),
    )


def strips(shape: torch.Size, m: int) -> Iterator[Strip]:
    """Cover [B, H, W, C] maps with even strips: parts of a large map, or several small ones."""
    images, rows, columns = shape[0], math.ceil(shape[1] / m), math.ceil(shape[2] / m)
    parts = math.ceil(rows * columns / STRIP_TILES)
    together, height = max(1, STRIP_TILES // (rows * columns)), m * math.ceil(rows / parts)
    for first in range(0, images, together):
        for top in range(0, shape[1], height):
            yield Strip(slice(first, first + together), range(top, min(top + height, shape[1])))


def to_tiles(maps: Tensor, strip: Strip, matrix: TileMatrix) -> Tensor:
    """A strip of contiguous [B, H, W, C] maps, transformed: [T, n*n, C]."""
    top = max(strip.rows.start - matrix.margin, 0)
    pixels = maps[strip.images, top : strip.rows.stop + matrix.margin]
    images, height, width, channels = pixels.shape
    lines, first = math.ceil(len(strip.rows) / matrix.step), strip.rows.start - top
    down = _gather(pixels, _down_to_tiles(matrix, images, height, width, lines, first))
    along = _gather(down, _along_to_tiles(matrix, images * lines, width))
    return along.view(-1, len(matrix.values) ** 2, channels)


def from_tiles(tiles: Tensor, shape: torch.Size, matrix: TileMatrix) -> Tensor:
    """[T*n*n, C] tiles, transformed back to a strip of [B, H, W, C] `shape`."""
    images, height, width, _ = shape
    lines = images * math.ceil(height / matrix.step)
    along = _gather(tiles, _along_from_tiles(matrix, lines, width))
    return _gather(along, _down_from_tiles(matrix, images, height, width)).view(shape)


class _Plan(NamedTuple):
    sources: Tensor
    offsets: Tensor
    weights: Tensor


def _gather(pixels: Tensor, plan: _Plan) -> Tensor:
    return F.embedding_bag(
        plan.sources,
        pixels.view(-1, pixels.shape[-1]),
        plan.offsets,
        per_sample_weights=plan.weights,
        mode="sum",
        include_last_offset=True,
    )


_remembered = lru_cache(maxsize=256)  # the plans of some twenty canvases


@_remembered
def _down_to_tiles(
    matrix: TileMatrix, images: int, height: int, width: int, lines: int, first: int
) -> _Plan:
    """From [B, H, W] pixels to [L, W, n], for `lines` in each image from row `first` on."""
    n, window = matrix.values.shape
    image, line, column, i, tap = _axes(images, lines, width, n, window)
    row = first + line * matrix.step - matrix.margin + tap
    weights = matrix.values[i, tap] * ((row >= 0) & (row < height))
    return _without_zeros((image * height + row) * width + column, weights)


@_remembered
def _along_to_tiles(matrix: TileMatrix, lines: int, width: int) -> _Plan:
    """From [L, W, n] to [T, n, n]."""
    n, window = matrix.values.shape
    line, tile, i, j, tap = _axes(lines, math.ceil(width / matrix.step), n, n, window)
    column = tile * matrix.step - matrix.margin + tap
    weights = matrix.values[j, tap] * ((column >= 0) & (column < width))
    return _without_zeros((line * width + column) * n + i, weights)


@_remembered
def _along_from_tiles(matrix: TileMatrix, lines: int, width: int) -> _Plan:
    """From [T, n, n] to [L, W, n]."""
    n, m = matrix.values.shape
    line, column, i, j = _axes(lines, width, n, n)
    tile = line * math.ceil(width / m) + column // m
    return _without_zeros((tile * n + i) * n + j, matrix.values[j, column % m])


@_remembered
def _down_from_tiles(matrix: TileMatrix, images: int, height: int, width: int) -> _Plan:
    """From [L, W, n] to [B, H, W] pixels."""
    n, m = matrix.values.shape
    image, row, column, i = _axes(images, height, width, n)
    line = image * math.ceil(height / m) + row // m
    return _without_zeros((line * width + column) * n + i, matrix.values[i, row % m])


def _axes(*lengths: int) -> list[Tensor]:
    """Index ranges that broadcast to `lengths`."""
    return [
        torch.arange(length, dtype=torch.int32).view(-1, *[1] * (len(lengths) - axis - 1))
        for axis, length in enumerate(lengths)
    ]


def _without_zeros(sources: Tensor, weights: Tensor) -> _Plan:
    """A plan that sums over the last axis."""
    sources, weights = (part.flatten(0, -2) for part in torch.broadcast_tensors(sources, weights))
    used = weights != 0
    offsets = F.pad(used.sum(1).cumsum(0), (1, 0)).int()
    positions = used.flatten().nonzero()[:, 0]
    return _Plan(sources.take(positions), offsets, weights.take(positions))
