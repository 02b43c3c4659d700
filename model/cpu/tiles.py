"""Move channels-last maps into and out of Winograd's tiled form, a cache-sized strip at a time.

Each transform is a small matrix applied down the rows and then along the columns of every tile.
Down the rows that is a matrix product with whole image rows. Along the columns, where tiles
overlap and run off the edge, it is a weighted gather of pixels, which `embedding_bag` does.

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

import torch
from torch import Tensor
from torch.nn import functional as F

STRIP_TILES = 192  # enough for an efficient matrix product, few enough to stay in the cache
POINTS = (1, -1, 0, 2, -2, 0.5, -0.5, -0.25)  # small and well spread, which limits rounding


@dataclass(frozen=True, eq=False)
class TileMatrix:
    """Maps a window of pixels to `n` tile values, or back by its transpose."""

    values: Tensor  # [n, window]
    step: int  # m, pixels from one window to the next
    margin: int  # pixels by which the first window starts before the map


class Algorithm(NamedTuple):
    """F(m×m, 3×3): `outputs.T @ ((filters @ g) * (inputs @ d))` correlates `d` with `g`."""

    inputs: TileMatrix
    filters: Tensor  # [n*n, 9], for both axes at once
    outputs: TileMatrix


class Strip(NamedTuple):
    images: slice
    tile_rows: range


@cache
@torch.inference_mode(False)
def algorithm(m: int) -> Algorithm:
    """Toom-Cook: evaluate both polynomials at `POINTS` and infinity, multiply, interpolate."""
    points = torch.tensor(POINTS[: m + 1], dtype=torch.float64)

    def evaluation(terms: int) -> Tensor:
        return torch.cat([torch.linalg.vander(points, N=terms), torch.eye(terms)[-1:]])

    interpolation = evaluation(m + 2).inverse().T.contiguous().round(decimals=12)
    return Algorithm(
        TileMatrix(interpolation.float(), step=m, margin=1),
        torch.kron(evaluation(3), evaluation(3)).float(),
        TileMatrix(evaluation(m).float(), step=m, margin=0),
    )


def strips(shape: torch.Size, m: int) -> Iterator[Strip]:
    """Cover [B, H, W, C] maps with even strips: parts of a large map, or several small ones."""
    images, rows, columns = shape[0], math.ceil(shape[1] / m), math.ceil(shape[2] / m)
    parts = math.ceil(rows * columns / STRIP_TILES)
    together, height = max(1, STRIP_TILES // (rows * columns)), math.ceil(rows / parts)
    for first in range(0, images, together):
        for top in range(0, rows, height):
            yield Strip(slice(first, first + together), range(top, min(top + height, rows)))


def to_tiles(maps: Tensor, strip: Strip, matrix: TileMatrix) -> Tensor:
    """A strip of contiguous [B, H, W, C] maps, transformed: [n*n, T, C]."""
    maps, n = maps[strip.images], len(matrix.values)
    images, _, width, channels = maps.shape
    lines = maps.new_empty(len(strip.tile_rows), images, n, width * channels)
    for line, (values, pixels) in zip(lines, _windows(maps, strip, matrix), strict=True):
        torch.bmm(values, pixels, out=line)
    plan = _plan_to_tiles(matrix, len(lines) * images, width)
    return _gather(lines.view(-1, channels), plan).view(n * n, -1, channels)


def from_tiles(tiles: Tensor, maps: Tensor, strip: Strip, matrix: TileMatrix, *, add: bool) -> None:
    """Write [n*n, T, C] tiles, transformed back, to their strip of `maps`, or `add` them to it."""
    maps, rows = maps[strip.images], len(strip.tile_rows)
    images, _, width, channels = maps.shape
    lines = _gather(tiles.view(-1, channels), _plan_from_tiles(matrix, rows * images, width))
    lines = lines.view(rows, images, -1, width * channels)
    for line, (values, pixels) in zip(lines, _windows(maps, strip, matrix), strict=True):
        pixels.baddbmm_(values.mT, line, beta=int(add))


def _windows(maps: Tensor, strip: Strip, matrix: TileMatrix) -> Iterator[tuple[Tensor, Tensor]]:
    """For each row of tiles, the image rows under it and the matrix columns that meet them."""
    for tile_row in strip.tile_rows:
        start = tile_row * matrix.step - matrix.margin
        top, bottom = max(start, 0), min(start + matrix.values.shape[1], maps.shape[1])
        values = matrix.values[:, top - start : bottom - start].contiguous()
        yield values.expand(len(maps), -1, -1), maps[:, top:bottom].flatten(2)


class _Plan(NamedTuple):
    sources: Tensor
    offsets: Tensor
    weights: Tensor


def _gather(table: Tensor, plan: _Plan) -> Tensor:
    return F.embedding_bag(
        plan.sources,
        table,
        plan.offsets,
        per_sample_weights=plan.weights,
        mode="sum",
        include_last_offset=True,
    )


@lru_cache(maxsize=128)
def _plan_to_tiles(matrix: TileMatrix, lines: int, width: int) -> _Plan:
    """From [L, n, W] pixels to [n, n, L, tiles in a line]."""
    n, window = matrix.values.shape
    i, j, line, tile, tap = _axes(n, n, lines, math.ceil(width / matrix.step), window)
    column = tile * matrix.step - matrix.margin + tap
    weights = matrix.values[j, tap] * ((column >= 0) & (column < width))
    return _without_zeros((line * n + i) * width + column, weights)


@lru_cache(maxsize=128)
def _plan_from_tiles(matrix: TileMatrix, lines: int, width: int) -> _Plan:
    """From [n, n, L, tiles in a line] to [L, n, W] pixels."""
    n, m = matrix.values.shape
    line, i, column, j = _axes(lines, n, width, n)
    sources = ((i * n + j) * lines + line) * math.ceil(width / m) + column // m
    return _without_zeros(sources, matrix.values[j, column % m])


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
