"""The boxes that the RPN scores and refines."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Anchors(nn.Module):
    """Anchors are numbered by row, column, aspect ratio and size, as the RPN head emits them.

    Only one cell's anchors are kept for each level. The rest follow from their number, so no
    canvas needs a table of its own and detection builds only those that it decodes.
    """

    cells: Tensor  # [levels, A, 4]

    def __init__(self, *, sizes: Sequence[Sequence[int]], aspect_ratios: Sequence[float]) -> None:
        super().__init__()
        # On the CPU even when the model is built on the meta device: no checkpoint holds these.
        root = torch.tensor(aspect_ratios, device="cpu").sqrt()[:, None]
        sides = torch.tensor(sizes, device="cpu")[:, None]
        widths, heights = ((1 / root) * sides).flatten(1), (root * sides).flatten(1)
        cells = (torch.stack([-widths, -heights, widths, heights], -1) / 2).round()
        self.register_buffer("cells", cells, persistent=False)

    @property
    def per_cell(self) -> int:
        return self.cells.shape[1]

    def all(self, grids: Sequence[Sequence[int]], canvas: Sequence[int]) -> Tensor:
        """Every anchor of every level, in order: [N, 4]."""
        counts = [rows * columns * self.per_cell for rows, columns in grids]
        numbers = [torch.arange(count, device=self.cells.device) for count in counts]
        return torch.cat([self.at(n, i, grids[i], canvas) for i, n in enumerate(numbers)])

    def at(self, index: Tensor, level: int, grid: Sequence[int], canvas: Sequence[int]) -> Tensor:
        """The anchors numbered `index` on a level whose map is `grid` cells: [*index.shape, 4]."""
        cell = index // self.per_cell
        x = cell % grid[1] * (canvas[1] // grid[1])
        y = cell // grid[1] * (canvas[0] // grid[0])
        return self.cells[level][index % self.per_cell] + torch.stack([x, y, x, y], -1)
