"""The kernels are compiled where they run, so each detector tests them before it trusts them."""

import torch

from kernels import grouped_nms, multilevel_roi_align


def check_kernels(device: torch.device, dtype: torch.dtype) -> None:
    """Raise unless NMS and RoIAlign give on `device` what they give on the CPU."""
    generator = torch.Generator().manual_seed(0)
    corners = torch.rand(2, 1200, 2, generator=generator) * 60
    boxes = torch.cat([corners, corners + torch.rand(2, 1200, 2, generator=generator) * 40], -1)
    scores, groups = (torch.randint(n, (2, 1200), generator=generator) for n in (50, 3))
    expected = grouped_nms(boxes, scores, groups, 0.3, 500)
    found = grouped_nms(boxes.to(device), scores.to(device), groups.to(device), 0.3, 500)
    if not all(torch.equal(a.cpu(), b) for a, b in zip(found, expected, strict=True)):
        raise _mismatch("NMS", device)

    maps = [torch.rand(2, 16, n, n + 3, generator=generator).to(dtype) for n in (20, 10)]
    rois = torch.cat([groups[0, :30, None] % 2, boxes[0, :30]], 1)
    levels, settings = groups[1, :30] % 2, ([1 / 4, 1 / 8], (7, 7), 2, False)
    exact = multilevel_roi_align([each.float() for each in maps], rois, levels, *settings)
    pooled = multilevel_roi_align(
        [each.to(device) for each in maps], rois.to(device), levels.to(device), *settings
    )
    if not torch.allclose(pooled.cpu().float(), exact, rtol=0, atol=1e-5 + torch.finfo(dtype).eps):
        raise _mismatch("RoIAlign", device)


def _mismatch(kernel: str, device: torch.device) -> RuntimeError:
    return RuntimeError(
        f"the {kernel} kernel on {device} disagrees with the CPU, so its detections cannot be "
        "trusted; check that the driver supports the installed CUDA, or use --device cpu"
    )
