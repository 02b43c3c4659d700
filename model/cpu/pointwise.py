"""Matrix products as 1×1 convolutions, so that a convolution backend runs them.

torch's own fp32 product goes to MKL, which on AMD's processors is half as fast as oneDNN.
"""

from torch import Tensor, nn

from model.speedups.fusion import FusedConv


def pointwise_conv(weight: Tensor, bias: Tensor | None, *, groups: int = 1) -> nn.Conv2d:
    """From a linear layer's [outputs, inputs] weight, or those of `groups` layers in a row."""
    conv = nn.Conv2d(groups * weight.shape[1], len(weight), 1, groups=groups, device="meta")
    conv.weight = nn.Parameter(weight[..., None, None], requires_grad=False)
    conv.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)
    return conv


class OverRows(nn.Module):
    """Runs a 1×1 convolution on [N, C] rows, as one image that is N pixels wide."""

    def __init__(self, conv: nn.Module) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, rows: Tensor) -> Tensor:
        return self.conv(rows[None, None].permute(0, 3, 1, 2))[0, :, 0].T


def apply_pointwise_linears(head: nn.Sequential) -> None:
    """Each of the box head's linear layers is followed by a ReLU."""
    for index, layer in enumerate(list(head)):
        if isinstance(layer, nn.Linear):
            head[index] = OverRows(FusedConv(pointwise_conv(layer.weight, layer.bias), relu=True))
            head[index + 1] = nn.Identity()
