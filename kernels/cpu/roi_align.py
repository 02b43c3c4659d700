"""RoIAlign on the CPU as `embedding_bag`.

A channels-last map is a table with one row per cell, and an output bin is a weighted sum of a
few of its rows. The gradient is the same sum with the roles of bins and cells exchanged.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

_TAPS_PER_CHUNK = 1 << 17  # keeps a chunk's output in cache until it is copied into place


class _Taps(NamedTuple):
    """What some RoIs of one level read: k RoIs, T taps for each bin."""

    rois: Tensor  # [k]
    cells: Tensor  # [k * bins, T], rows of the level's table
    weights: Tensor  # [k * bins, T]


def forward(
    features: list[Tensor],
    rois: Tensor,
    levels: Tensor,
    scales: list[float],
    output_size: list[int],
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    output = features[0].new_empty(len(rois), *output_size, features[0].shape[1])
    unread = torch.ones(len(rois), dtype=torch.bool)
    for level, (feature, scale) in enumerate(zip(features, scales, strict=True)):
        batch, _, height, width = feature.shape
        table = _rows(feature)
        shape = (batch, height, width)
        for taps in _taps(
            rois, levels == level, shape, scale, output_size, sampling_ratio, aligned
        ):
            weights = taps.weights.to(table.dtype)
            bins = embedding_bag(taps.cells, table, per_sample_weights=weights, mode="sum")
            output.index_copy_(0, taps.rois, bins.view(len(taps.rois), *output.shape[1:]))
            unread[taps.rois] = False
    return output.index_fill_(0, unread.nonzero()[:, 0], 0).permute(0, 3, 1, 2)


def backward(
    grad: Tensor,
    rois: Tensor,
    levels: Tensor,
    batch: int,
    heights: list[int],
    widths: list[int],
    scales: list[float],
    sampling_ratio: int,
    aligned: bool,
) -> list[Tensor]:
    _, channels, *output_size = grad.shape
    table = _rows(grad)
    bins_of_roi = torch.arange(len(table)).view(len(rois), output_size[0] * output_size[1])
    grads = []
    for level, (height, width, scale) in enumerate(zip(heights, widths, scales, strict=True)):
        shape = (batch, height, width)
        bins, cells, weights = [levels[:0]], [levels[:0]], [rois[:0, 0]]
        for taps in _taps(
            rois, levels == level, shape, scale, output_size, sampling_ratio, aligned
        ):
            bins.append(bins_of_roi[taps.rois].flatten().repeat_interleave(taps.cells.shape[1]))
            cells.append(taps.cells.flatten())
            weights.append(taps.weights.flatten())
        sorted_cells, order = torch.cat(cells).sort(stable=True)
        summed = embedding_bag(
            torch.cat(bins)[order],
            table,
            torch.searchsorted(sorted_cells, torch.arange(batch * height * width)),
            per_sample_weights=torch.cat(weights)[order].to(table.dtype),
            mode="sum",
        )
        grads.append(summed.view(*shape, channels).permute(0, 3, 1, 2))
    return grads


def _rows(maps: Tensor) -> Tensor:
    """[B, C, H, W] as [B * H * W, C], which is free when it is channels-last."""
    return maps.detach().permute(0, 2, 3, 1).flatten(0, 2).contiguous()


def _taps(
    rois: Tensor,
    on_level: Tensor,
    shape: tuple[int, int, int],
    scale: float,
    output_size: list[int],
    sampling_ratio: int,
    aligned: bool,
) -> Iterator[_Taps]:
    """The taps of a level's RoIs, in chunks that share one sampling grid."""
    batch, height, width = shape
    corners = rois[:, [2, 1, 4, 3]] * scale - (0.5 if aligned else 0.0)
    starts, extents = corners[:, :2], corners[:, 2:] - corners[:, :2]  # [K, 2] as (y, x)
    usable = on_level & extents.isfinite().all(1) & (rois[:, 0] >= 0) & (rois[:, 0] < batch)
    steps = (extents if aligned else extents.clamp(min=1)) / rois.new_tensor(output_size)
    adaptive = sampling_ratio <= 0
    grids = steps.ceil() if adaptive else torch.full_like(steps, sampling_ratio)
    pending = (usable & (grids > 0).all(1)).nonzero()[:, 0]
    while len(pending):
        rows, columns = grids[pending[0]].tolist()
        alike = (grids[pending] == grids[pending[0]]).all(1)
        per_roi = 4 * rows * columns * output_size[0] * output_size[1]
        for chunk in pending[alike].split(max(1, int(_TAPS_PER_CHUNK / per_roi))):
            (y, y_weights), (x, x_weights) = (
                _axis_taps(starts[chunk, i], steps[chunk, i], output_size[i], grid, size, adaptive)
                for i, grid, size in ((0, rows, height), (1, columns, width))
            )
            y = (rois[chunk, 0].long()[:, None, None] * height + y) * width
            cells = y[:, :, None, :, None] + x[:, None, :, None, :]
            weights = y_weights[:, :, None, :, None] * x_weights[:, None, :, None, :]
            yield _Taps(chunk, cells.flatten(3).flatten(0, 2), weights.flatten(3).flatten(0, 2))
        pending = pending[~alike]


def _axis_taps(
    starts: Tensor, steps: Tensor, bins: int, grid: float, size: int, adaptive: bool
) -> tuple[Tensor, Tensor]:
    """Cells and weights along one axis, each [k, bins, taps], for `grid` samples in a bin."""
    steps = steps[:, None, None]
    edges = starts[:, None, None] + torch.arange(bins)[:, None] * steps
    # Adaptive samples are over half a cell apart, so only so many can fall on the map.
    count = int(min(grid, 2 * size + 8) if adaptive else grid)
    samples = torch.arange(count, dtype=steps.dtype)
    if count < grid:
        samples = samples + ((-2 - edges) / steps * grid).floor().clamp(0, grid - count)
    positions = edges + (samples + 0.5) * steps / grid
    shares = ((positions >= -1) & (positions <= size)).to(steps.dtype) / grid
    positions = positions.nan_to_num().clamp(0, size - 1)
    low = positions.long()
    fractions = positions - low
    cells = torch.cat([low, (low + 1).clamp(max=size - 1)], dim=2)
    weights = torch.cat([(1 - fractions) * shares, fractions * shares], dim=2)
    if not adaptive:
        return cells, weights
    # They are also at most a cell apart, so merging taps on the same cell halves them.
    first = low[:, :, :1]
    window = (first + torch.arange(int((cells - first).max()) + 1)).clamp(max=size - 1)
    return window, weights.new_zeros(window.shape).scatter_add_(2, cells - first, weights)
