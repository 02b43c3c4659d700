"""Small squares cut from a pyramid of feature maps."""

import torch
from torch import Tensor


def patches_around(maps: list[Tensor], cells: Tensor, *, radius: int) -> tuple[Tensor, Tensor]:
    """The squares around [B, S] `cells`, which are numbered row by row through all the maps.

    Returns them as [B*S, side, side, C], with zeros beyond a map's edge, and a mask
    [B*S, side, side, 1] of what lies on the map.
    """
    start, height, width = torch.zeros(3, *cells.shape, dtype=cells.dtype, device=cells.device)
    total = 0
    for x in maps:  # each cell ends up with the geometry of the last map to start before it
        reached = cells >= total
        for values, value in ((start, total), (height, x.shape[2]), (width, x.shape[3])):
            values.masked_fill_(reached, value)
        total += x.shape[2] * x.shape[3]

    start, height, width, cells = (v[..., None, None] for v in (start, height, width, cells))
    offsets = torch.arange(-radius, radius + 1, device=cells.device)
    rows, columns = (cells - start) // width + offsets[:, None], (cells - start) % width + offsets
    on_map = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    image = torch.arange(len(cells), device=cells.device).view(-1, 1, 1, 1)
    index = (start + rows * width + columns) * on_map + image * total  # [B, S, side, side]

    table = torch.cat([x.permute(0, 2, 3, 1).flatten(1, 2) for x in maps], 1).flatten(0, 1)
    on_map = on_map.flatten(0, 1)[..., None]
    patches = table.index_select(0, index.flatten()).view(len(on_map), *index.shape[2:], -1)
    return patches * on_map, on_map
