import copy

import pytest
import torch
from torch import nn

from model.cpu.onednn import OneDnnConv


@torch.inference_mode()
@pytest.mark.parametrize("groups", [1, 4])
def test_each_shape_gets_the_layout_that_onednn_asks_for(groups):
    torch.manual_seed(0)
    conv = nn.Conv2d(512 * groups, 512 * groups, 1, groups=groups)
    fast, ops = OneDnnConv(copy.deepcopy(conv), relu=True), torch.ops.mkldnn
    for width in (70, 63, 20, 200, 63):
        x = torch.randn(1, conv.in_channels, 1, width)
        torch.testing.assert_close(fast(x), conv(x).relu(), atol=1e-4, rtol=0)
        wanted = ops._reorder_convolution_weight(conv.weight, *fast.geometry, x.shape)
        kept = fast.weight.for_input(x.shape)
        assert ops._get_mkldnn_serialized_md(kept).equal(ops._get_mkldnn_serialized_md(wanted))
