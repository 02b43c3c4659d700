import subprocess
import sys

import pytest
import torch

import kernels
from tests.kernels.samples import nms_inputs, pyramid
from tests.support.gpu import CUDA, needs_gpu


@pytest.mark.parametrize("where", ["cpu", CUDA])
def test_opcheck(where):
    operators = torch.ops.rayrcnn
    candidates = [each.to(where) for each in nms_inputs(0, 2, 40, 3)]
    torch.library.opcheck(operators.grouped_nms, (*candidates, 0.5, 10))

    features, rois, levels, scales = pyramid(0, 8)
    features = [feature.to(where).requires_grad_() for feature in features]
    rois, levels = rois.to(where), levels.to(where)
    torch.library.opcheck(
        operators.multilevel_roi_align, (features, rois, levels, scales, [2, 3], 2, False)
    )
    grad = torch.ones(len(rois), 8, 2, 3, device=where)
    torch.library.opcheck(
        operators.multilevel_roi_align_backward,
        (grad, rois, levels, 2, [13, 7, 1], [17, 9, 3], scales, 2, False),
    )


def test_importing_is_light():
    heavy = "{'cupy', 'torchvision', 'torch._dynamo'}"
    script = f"import sys, kernels; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


MAPS, ROIS, BOXES = torch.ones(1, 2, 3, 3), torch.ones(1, 5), torch.ones(3, 4)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: kernels.nms(BOXES, torch.ones(2), 0.5), r"got \[3, 4\], \[2\]"),
        (lambda: kernels.grouped_nms(BOXES, BOXES, BOXES, 0.5, 1), r"boxes \[B, N, 4\]"),
        (lambda: kernels.roi_align(MAPS[0], ROIS, 2), r"maps \[B, C, H, W\]"),
        (lambda: kernels.roi_align(MAPS.int(), ROIS, 2), "float dtype"),
        (lambda: kernels.roi_align(MAPS, BOXES, 2), r"rois \[K, 5\]"),
        (lambda: kernels.roi_align(MAPS, ROIS, 0), "output_size"),
        (lambda: kernels.roi_align(MAPS, ROIS, 2**16), "at most"),
        (lambda: kernels.roi_align(MAPS.to("meta"), ROIS, 2), "cpu and meta"),
    ],
)
def test_a_wrong_call_names_its_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


@needs_gpu
def test_kernels_follow_the_current_stream_and_replay_in_a_graph():
    def inputs(seed):
        features, rois, levels, _ = pyramid(seed, 8)
        return [*nms_inputs(seed, 2, 500, 3), rois, levels, *features]

    def both(boxes, scores, groups, rois, levels, *features):
        scales = [1 / 4, 1 / 8, 1 / 32]
        pooled = kernels.multilevel_roi_align(features, rois, levels, scales, (7, 7), 2, False)
        return pooled, *kernels.grouped_nms(boxes, scores, groups, 0.5, 50)

    def overwrite(seed):
        for target, source in zip(static, [each.cuda() for each in inputs(seed)], strict=True):
            torch.cuda._sleep(10_000_000)  # a kernel on another stream would run too soon
            target.copy_(source)

    static = [each.cuda() for each in inputs(0)]
    both(*static)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        overwrite(1)
        torch.testing.assert_close(both(*static), both(*inputs(1)), check_device=False)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = both(*static)
    overwrite(2)
    graph.replay()
    torch.testing.assert_close(replayed, both(*inputs(2)), check_device=False)
