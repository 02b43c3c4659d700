"""Give each convolution its BatchNorm, residual and ReLU, so a backend can do them in one pass."""

from collections.abc import Callable
from itertools import pairwise

from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval


class FusedConv(nn.Module):
    """`relu(conv(x) + residual)`, in plain torch. Backends replace it by `apply_backend`."""

    def __init__(self, conv: nn.Conv2d, *, relu: bool) -> None:
        super().__init__()
        self.conv = conv
        self.relu = relu

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """A backend may overwrite `residual`."""
        y = self.conv(x)
        if residual is not None:
            y += residual
        return y.relu_() if self.relu else y


class FusedResidualBlock(nn.Module):
    """torchvision's BasicBlock or Bottleneck, once its BatchNorm is folded."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        convs = [FusedConv(c, relu=True) for c in block.children() if isinstance(c, nn.Conv2d)]
        self.branch = nn.Sequential(*convs[:-1])
        self.join = convs[-1]
        self.shortcut = dict(block.named_children()).get("downsample", nn.Identity())

    def forward(self, x: Tensor) -> Tensor:
        return self.join(self.branch(x), self.shortcut(x))


def apply_batch_norm_folding(model: nn.Module) -> None:
    """Every module that we use declares a BatchNorm right after the convolution it follows."""
    for parent in list(model.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, nn.Identity())


def apply_fusion(parent: nn.Module) -> None:
    """Wrap every convolution in a `FusedConv`. Fold BatchNorm first."""
    from torchvision.models.resnet import BasicBlock, Bottleneck

    layers = [(name, m) for name, m in parent.named_children() if not isinstance(m, nn.Identity)]
    for (name, layer), (next_name, following) in pairwise([*layers, ("", nn.Identity())]):
        if isinstance(layer, BasicBlock | Bottleneck):
            setattr(parent, name, block := FusedResidualBlock(layer))
            apply_fusion(block.shortcut)
        elif isinstance(layer, nn.Conv2d):
            relu = isinstance(parent, nn.Sequential) and isinstance(following, nn.ReLU)
            setattr(parent, name, FusedConv(layer, relu=relu))
            if relu:
                setattr(parent, next_name, nn.Identity())
        else:
            apply_fusion(layer)


def apply_backend(model: nn.Module, convert: Callable[[FusedConv], nn.Module]) -> None:
    """Replace each `FusedConv` by what `convert` makes of it, which may be itself."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, FusedConv):
            model.set_submodule(name, convert(layer))
