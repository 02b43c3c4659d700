"""The emulation can fail: each fault planted in the CUDA source changes a result."""

import pytest
import torch

import kernels
from tests.kernels.samples import expected_nms, expected_roi_align, nms_inputs, pyramid
from tests.kernels.shim import ORDERS, emulated_cuda


def nms_is_right():
    inputs = (*nms_inputs(0, 1, 200, 1), 0.5, 200)
    return all(map(torch.equal, kernels.grouped_nms(*inputs), expected_nms(*inputs)))


def roi_align_is_right():
    features, *where = pyramid(0, 16)
    # Each map lies between two copies of itself, so that a faulty kernel's stray reads are safe.
    padded = [torch.cat([f] * 3).contiguous(memory_format=torch.channels_last) for f in features]
    inputs = ([each[2:4] for each in padded], *where, (7, 7), 2, False)
    found = kernels.multilevel_roi_align(*inputs)
    return torch.allclose(found, expected_roi_align(*inputs), atol=1e-5)


@pytest.mark.parametrize(
    ("is_right", "old", "new"),
    [
        (nms_is_right, "__syncthreads();  // the new survivors are visible", ""),
        (nms_is_right, "__syncthreads();  // the queue is filled", ""),
        (
            nms_is_right,
            "kept_boxes[slot] = queued_box[mate]",
            "kept_boxes[slot] = queued_box[lane]",
        ),
        (roi_align_is_right, "__syncthreads();  // the table is filled", ""),
        (roi_align_is_right, "(long long)roi.x.size *", "(long long)(roi.x.size - 1) *"),
    ],
)
def test_a_planted_fault_is_caught(is_right, old, new):
    def passes(order, **options):
        with emulated_cuda(order, **options):
            try:
                return is_right()
            except AssertionError as error:
                assert "different barriers" in str(error)
                return False

    assert passes("shuffled")
    assert not all(passes(order, edit=lambda source: source.replace(old, new)) for order in ORDERS)
