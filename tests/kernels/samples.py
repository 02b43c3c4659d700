"""Seeded inputs for the kernels, and torchvision's answers to them."""

import numpy as np
import torch
import torchvision


def random_boxes(seed, *shape, field=100.0, side=40.0):
    values = torch.rand(*shape, 4, generator=torch.Generator().manual_seed(seed))
    corners = values[..., :2] * field
    return torch.cat([corners, corners + values[..., 2:] * side], dim=-1)


def nms_inputs(seed, batch, n, groups):
    """Crowded boxes, with tied scores and missing candidates; at odd seeds also tied IoUs."""
    random = np.random.default_rng(seed)
    boxes = random_boxes(seed, batch, n, field=30.0, side=20.0)
    scores = torch.from_numpy(random.integers(-20, 200, (batch, n))).float()
    names = random.integers(-(2**40), 2**40, groups)
    return (
        boxes.round() if seed % 2 else boxes,
        scores.where(scores >= 0, -torch.inf),
        torch.from_numpy(random.choice(names, (batch, n))),
    )


def expected_nms(boxes, scores, groups, threshold, max_kept):
    """Group by group: torchvision's `batched_nms` shifts the coordinates, which rounds them."""
    indices, counts = torch.zeros(len(boxes), max_kept, dtype=torch.int64), []
    for image, row in enumerate(scores.tolist()):
        kept = []
        for group in groups[image].unique():
            members = ((groups[image] == group) & (scores[image] > -torch.inf)).nonzero()[:, 0]
            chosen = torchvision.ops.nms(
                boxes[image, members], scores[image, members], float(np.float32(threshold))
            )
            kept += members[chosen].tolist()
        kept = sorted(kept, key=lambda index: (-row[index], index))[:max_kept]
        indices[image, : len(kept)] = torch.tensor(kept, dtype=torch.int64)
        counts.append(len(kept))
    return indices, torch.tensor(counts, dtype=torch.int64)


def pyramid(seed, channels, count=12):
    """Features, RoIs that reach past every edge, their levels, and the scales."""
    generator = torch.Generator().manual_seed(seed)
    sizes = ((13, 17), (7, 9), (1, 3))
    features = [torch.randn(2, channels, *size, generator=generator) for size in sizes]
    images = torch.randint(2, (count, 1), generator=generator)
    rois = torch.cat([images, random_boxes(seed, count, field=70.0, side=60.0) - 20], dim=1)
    return features, rois, torch.arange(count) % 3, [1 / 4, 1 / 8, 1 / 32]


def expected_roi_align(features, rois, levels, scales, output_size, sampling_ratio, aligned):
    return sum(
        torchvision.ops.roi_align(feature, rois, output_size, scale, sampling_ratio, aligned)
        * (levels == level)[:, None, None, None]
        for level, (feature, scale) in enumerate(zip(features, scales, strict=True))
    )
