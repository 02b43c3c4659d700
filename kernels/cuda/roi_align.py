"""Launches roi_align.cu."""

import numpy as np
from torch import Tensor

from kernels.cuda.runtime import Kernel, dense, launch, real_type

_THREADS = 224  # kThreads
MAX_LEVELS = 8  # kMaxLevels

# The kernels' Level and Problem. They go by value, so a CUDA graph captures them with the launch.
_LEVEL = np.dtype([("data", "u8"), ("scale", "f8"), ("height", "i4"), ("width", "i4")])
_SETTINGS = ("level_count", "batch", "channels", "rows", "columns", "sampling_ratio", "aligned")
_PROBLEM = np.dtype(
    [("levels", _LEVEL, MAX_LEVELS), *((name, "i4") for name in (*_SETTINGS, "padding"))]
)


def forward(
    features: list[Tensor],
    rois: Tensor,
    levels: Tensor,
    scales: list[float],
    output_size: list[int],
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    maps = [dense(feature.permute(0, 2, 3, 1)) for feature in features]
    output = maps[0].new_empty(len(rois), *output_size, maps[0].shape[3])
    _launch("roi_align_forward", maps, output, rois, levels, scales, sampling_ratio, aligned)
    return output.permute(0, 3, 1, 2)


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
    sums = [
        grad.new_zeros(batch, height, width, grad.shape[1], dtype=real_type(grad.dtype))
        for height, width in zip(heights, widths, strict=True)
    ]
    pooled = dense(grad.permute(0, 2, 3, 1))
    _launch("roi_align_backward", sums, pooled, rois, levels, scales, sampling_ratio, aligned)
    return [level.to(grad.dtype).permute(0, 3, 1, 2) for level in sums]


def _launch(
    name: str,
    maps: list[Tensor],
    pooled: Tensor,
    rois: Tensor,
    levels: Tensor,
    scales: list[float],
    sampling_ratio: int,
    aligned: bool,
) -> None:
    count, rows, columns, channels = pooled.shape
    problem = np.zeros(1, _PROBLEM)
    for number, (level, scale) in enumerate(zip(maps, scales, strict=True)):
        problem["levels"][0, number] = (level.data_ptr(), scale, *level.shape[1:3])
    settings = (len(maps), len(maps[0]), channels, rows, columns, sampling_ratio, aligned)
    for field, value in zip(_SETTINGS, settings, strict=True):
        problem[field] = value
    lanes = 16 // pooled.element_size()
    kernel = Kernel("roi_align.cu", name, pooled.dtype, 1 if channels % lanes else lanes)
    rois = dense(rois.to(real_type(pooled.dtype)))
    launch(kernel, count, _THREADS, problem, rois, dense(levels), pooled)
