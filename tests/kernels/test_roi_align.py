import pytest
import torch
import torchvision

import kernels
from tests.kernels.samples import expected_roi_align, pyramid, random_boxes
from tests.kernels.shim import emulated_cuda
from tests.support.gpu import needs_gpu

TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def test_a_case_worked_out_by_hand(device):
    """On a ramp, a bin's value is the ramp's at the bin's centre."""
    ramp = torch.arange(25.0, device=device).view(1, 1, 5, 5)
    roi = ramp.new_tensor([[0, 1, 1, 3, 3]])
    assert kernels.roi_align(ramp, roi, 2).flatten().tolist() == [9, 10, 14, 15]
    assert kernels.roi_align(ramp, roi, 2, aligned=True).flatten().tolist() == [6, 7, 11, 12]


@pytest.mark.parametrize(
    ("dtype", "channels", "output_size", "sampling_ratio", "aligned"),
    [
        (torch.float32, 16, (7, 7), 2, False),
        (torch.float32, 8, (2, 3), 0, True),
        (torch.float32, 5, (3, 1), 3, True),
        (torch.float32, 1, (1, 1), -1, False),
        (torch.float32, 3, (130, 2), 1, False),  # more taps than shared memory holds
        (torch.float16, 64, (7, 7), 2, False),
        (torch.float16, 3, (2, 2), -1, False),
        (torch.bfloat16, 24, (7, 7), 2, True),
        (torch.float64, 2, (3, 3), -1, True),
    ],
)
def test_values_and_gradients_equal_torchvisions(
    device, dtype, channels, output_size, sampling_ratio, aligned
):
    features, rois, levels, scales = pyramid(channels, channels)
    settings = (scales, output_size, sampling_ratio, aligned)
    ours = [feature.to(device, dtype).requires_grad_() for feature in features]
    wide = torch.promote_types(dtype, torch.float32)
    theirs = [feature.detach().to("cpu", wide).requires_grad_() for feature in ours]
    rois = rois.to(wide)

    found = kernels.multilevel_roi_align(ours, rois.to(device), levels.to(device), *settings)
    expected = expected_roi_align(theirs, rois, levels, *settings)
    grad = torch.randn(found.shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    found_grads = torch.autograd.grad(found, ours, grad.to(device))
    expected_grads = torch.autograd.grad(expected, theirs, grad.to(wide))

    assert found.permute(0, 2, 3, 1).is_contiguous()
    for actual, wanted in zip((found, *found_grads), (expected, *expected_grads), strict=True):
        assert actual.dtype == dtype
        close = {"atol": TOLERANCE[dtype], "rtol": TOLERANCE[dtype]}
        torch.testing.assert_close(actual.to("cpu", wide), wanted, **close)


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("sampling_ratio", [-1, 2])
def test_vast_empty_and_inverted_rois(device, sampling_ratio, aligned):
    maps = pyramid(0, 4)[0][1]
    corners = [[-150, -90, 170, 80], [-300, 1, 4, 5], [3, 3, 3, 3], [6, 5, 2, 1], [-1, -1, 9, 7]]
    rois = torch.tensor([[1.0, *each] for each in corners])
    settings = ((2, 3), 1.0, sampling_ratio, aligned)
    found = kernels.roi_align(maps.to(device), rois.to(device), *settings)
    if aligned and sampling_ratio < 0:  # torchvision cannot size a negative grid
        assert not found[3].any()
        found, rois = found[[0, 1, 2, 4]], rois[[0, 1, 2, 4]]
    torch.testing.assert_close(found.cpu(), torchvision.ops.roi_align(maps, rois, *settings))


@pytest.mark.parametrize("sampling_ratio", [-1, 2])
def test_a_roi_that_is_not_finite_or_names_no_map_reads_nothing(device, sampling_ratio):
    moat = torch.full((3, 6, 6, 4), torch.nan, device=device)  # a stray read would show
    moat[1] = 1
    maps = moat[1:2].permute(0, 3, 1, 2).requires_grad_()
    rois = maps.new_tensor([0, 1, 1, 4, 4]).repeat(20, 1)
    for row, value in enumerate([torch.nan, torch.inf, -torch.inf]):
        rois[5 * row : 5 * row + 5].diagonal().fill_(value)
    rois[15, 0], rois[16, 0] = -1, 1
    rois[17, 1:] = rois.new_tensor([-1e30, -1e30, 1e30, 1e30])
    levels = torch.tensor([0] * 18 + [-1, 1], device=device)

    found = kernels.multilevel_roi_align([maps], rois, levels, [1.0], (2, 2), sampling_ratio, False)
    assert found.abs().max() == 0
    assert torch.autograd.grad(found.sum(), maps)[0].abs().max() == 0


def test_takes_torchvisions_arguments(device):
    maps, boxes = pyramid(0, 5)[0][0], [random_boxes(0, 3), random_boxes(1, 2)]
    settings = {"output_size": 3, "spatial_scale": 0.125}
    found = kernels.roi_align(
        input=maps.to(device), boxes=[b.to(device) for b in boxes], **settings
    )
    expected = torchvision.ops.roi_align(maps, boxes, **settings)
    torch.testing.assert_close(found.cpu(), expected, check_stride=True)


def test_no_rois(device):
    maps = torch.ones(1, 3, 4, 4, device=device, requires_grad=True)
    found = kernels.roi_align(maps, maps.new_empty(0, 5), (2, 3))
    assert found.shape == (0, 3, 2, 3)
    assert not torch.autograd.grad(found.sum(), maps)[0].any()


def pool_past_two_billion_elements(device, levels):
    """The last RoI's output starts past element 2³¹, and must equal the same RoI's alone."""
    maps = pyramid(0, 256)[0][0].to(device, torch.float16)
    rois = maps.new_tensor([1, 2, 3, 11, 9]).expand(len(levels), 5)
    settings = ([1.0], (7, 7), 2, False)
    found = kernels.multilevel_roi_align([maps], rois, levels, *settings)
    assert found[:-1].numel() > 2**31
    alone = kernels.multilevel_roi_align([maps], rois[:1], levels[:1], *settings)
    assert alone.any() and torch.equal(found[-1], alone[0])


def test_output_past_two_billion_elements_emulated():
    with emulated_cuda(blocks=slice(-1, None)):  # the other pages are never touched
        pool_past_two_billion_elements("cpu", torch.zeros(171_200, dtype=torch.int64))


@needs_gpu
def test_output_past_two_billion_elements_on_a_gpu():
    pool_past_two_billion_elements("cuda", torch.zeros(171_200, dtype=torch.int64, device="cuda"))


def test_maps_past_two_billion_elements_emulated():
    maps = torch.empty(3, 2048, 2048, 256, dtype=torch.float16).permute(0, 3, 1, 2)
    maps[2, :, -4:, -4:] = 3
    rois, levels = torch.tensor([[2.0, 2045, 2045, 2047, 2047]]), torch.zeros(1, dtype=torch.int64)
    with emulated_cuda():
        found = kernels.multilevel_roi_align([maps], rois, levels, [1.0], (2, 2), 2, False)
    assert (found == 3).all()
