import pytest
import torch
import torchvision

import kernels
from tests.kernels.samples import expected_nms, nms_inputs, random_boxes


def assert_exact(device, inputs, threshold, max_kept):
    found = kernels.grouped_nms(*(each.to(device) for each in inputs), threshold, max_kept)
    expected = expected_nms(*inputs, threshold, max_kept)
    torch.testing.assert_close(found, expected, check_device=False)


@pytest.mark.parametrize(
    ("seed", "batch", "n", "groups", "threshold", "max_kept"),
    [
        (0, 1, 1, 1, 0.5, 1),
        (1, 2, 33, 1, 0.5, 50),
        (2, 3, 200, 5, 0.7, 64),
        (3, 1, 1300, 1, 0.3, 1300),
        (4, 1, 2500, 2, 0.1, 150),
        (5, 2, 1100, 40, 0.5, 7),
        (7, 1, 1500, 3, 0.9, 1100),
        (9, 1, 90, 2, 0.0, 90),
        (11, 1, 90, 2, 1.0, 90),
        (12, 1, 90, 2, -1.0, 90),
        (13, 2, 0, 1, 0.5, 4),
        (14, 0, 5, 1, 0.5, 4),
        (15, 1, 5, 1, 0.5, 0),
    ],
)
def test_equals_greedy_nms(device, seed, batch, n, groups, threshold, max_kept):
    assert_exact(device, nms_inputs(seed, batch, n, groups), threshold, max_kept)


def test_no_cap_hides_a_late_survivor(device):
    boxes = torch.tensor([0.0, 0, 10, 10]).repeat(1, 3000, 1)
    boxes[0, -1] += 50
    scores = torch.linspace(1, 0, 3000)[None]
    assert_exact(device, (boxes, scores, torch.zeros(1, 3000, dtype=torch.int64)), 0.5, 2)


def test_a_chain_alternates(device):
    """Each box overlaps only its neighbours, so every fate depends on all those before it."""
    boxes = torch.tensor([0.0, 0, 10, 10]) + torch.arange(70)[:, None] * torch.tensor([3, 0, 3, 0])
    kept = kernels.nms(boxes.to(device), torch.ones(70, device=device), 0.5)
    assert kept.tolist() == list(range(0, 70, 2))


def test_ninety_thousand_candidates_in_ninety_groups(device):
    boxes = random_boxes(0, 1, 1000).repeat(1, 90, 1)
    scores = torch.rand(1, 90_000, generator=torch.Generator().manual_seed(0))
    assert_exact(device, (boxes, scores, torch.arange(90_000)[None] // 1000), 0.5, 10)


def test_nan_scores_are_no_candidates_and_odd_boxes_do_no_harm(device):
    boxes, scores, groups = nms_inputs(0, 1, 100, 2)
    scores[0, ::7] = torch.nan
    boxes[0, 1::9, 0], boxes[0, 2::9, 3], boxes[0, 3::9, 2] = torch.nan, torch.inf, -5
    assert_exact(device, (boxes, scores, groups), 0.3, 100)


def test_strided_and_misaligned_inputs(device):
    boxes, scores, groups = (each.to(device) for each in nms_inputs(0, 2, 60, 3))
    shifted = torch.cat([boxes.new_zeros(1), boxes.flatten()])[1:].view_as(boxes)
    inputs = (shifted, scores.T.contiguous().T, groups[:1].expand(2, -1))
    expected = expected_nms(*(each.cpu() for each in inputs), 0.5, 60)
    torch.testing.assert_close(kernels.grouped_nms(*inputs, 0.5, 60), expected, check_device=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_nms_takes_torchvisions_arguments(device, dtype):
    boxes, scores, _ = nms_inputs(1, 1, 150, 1)  # here a score of -inf still takes part
    boxes, scores = boxes[0].to(dtype), scores[0].to(dtype)
    kept = kernels.nms(boxes=boxes.to(device), scores=scores.to(device), iou_threshold=0.5)
    assert kept.tolist() == torchvision.ops.nms(boxes, scores, 0.5).tolist()


def test_batched_nms_takes_torchvisions_arguments(device):
    boxes, scores, idxs = random_boxes(0, 150).round(), torch.arange(150.0), torch.arange(150) % 4
    kept = kernels.batched_nms(
        boxes.to(device), scores.to(device), idxs=idxs.int().to(device), iou_threshold=0.25
    )
    assert kept.tolist() == torchvision.ops.batched_nms(boxes, scores, idxs, 0.25).tolist()
    nothing = kernels.batched_nms(*(each[:0].to(device) for each in (boxes, scores, idxs)), 0.5)
    assert (nothing.shape, nothing.dtype) == ((0,), torch.int64)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("box", "group"), [([0, 0, 300, 300], 0), ([3400, 3400, 3500, 3500], 18)])
def test_no_duplicate_survives_half_precision(device, dtype, box, group):
    boxes = torch.tensor([box, box], dtype=dtype, device=device)
    idxs = torch.tensor([group, group], device=device)
    assert kernels.batched_nms(boxes, boxes.new_tensor([0.8, 0.9]), idxs, 0.5).tolist() == [1]


def test_the_lowest_index_wins_a_tie(device):
    boxes = torch.tensor([[0.0, 0, 10, 10], [1, 0, 11, 10], [0, 1, 10, 11]], device=device)
    assert kernels.nms(boxes, boxes.new_ones(3), 0.5).tolist() == [0]


@pytest.mark.parametrize("tenths", [1, 3, 5, 7])
def test_an_iou_at_the_threshold_is_kept(device, tenths):
    boxes = torch.tensor([[0.0, 0, 10, 1], [0, 0, tenths, 1]], device=device)
    assert kernels.nms(boxes, boxes.new_ones(2), tenths / 10).tolist() == [0, 1]
    assert kernels.nms(boxes, boxes.new_ones(2), tenths / 10 - 1e-6).tolist() == [0]
