"""Feature extractors, assembled from torchvision's classifiers and FPN."""

from collections import OrderedDict

from torch import Tensor, nn

from model.presets import Preset

FPN_CHANNELS = 256
_TINY_LAYERS = ((3, 16, 2), (16, 32, 2), (32, 64, 2), *[(64, 64, 1)] * 3)  # in, out, stride


class PyramidBackbone(nn.Module):
    """A classifier's stages, some of which feed an FPN. One coarser map follows the FPN's."""

    def __init__(self, *, body: nn.Sequential, taps: dict[str, int], norm: bool) -> None:
        from torchvision.ops import FeaturePyramidNetwork

        super().__init__()
        self.body = body
        self.taps = tuple(taps)
        self.fpn = FeaturePyramidNetwork(
            list(taps.values()), FPN_CHANNELS, norm_layer=nn.BatchNorm2d if norm else None
        )

    def forward(self, x: Tensor) -> list[Tensor]:
        tapped = {}
        for name, stage in self.body.named_children():
            x = stage(x)
            if name in self.taps:
                tapped[name] = x
        maps = list(self.fpn(tapped).values())
        return [*maps, maps[-1][:, :, ::2, ::2]]


class SingleMapBackbone(nn.Sequential):
    def forward(self, x: Tensor) -> list[Tensor]:
        return [super().forward(x)]


def build_backbone(preset: Preset) -> tuple[nn.Module, int, tuple[int, ...]]:
    """The backbone, the channels of its maps, and the strides of those that RoIs pool from."""
    from torchvision import models  # seconds to import, which preprocessing should not pay

    if preset.backbone == "tiny":
        return _tiny_backbone(), _TINY_LAYERS[-1][1], (8,)

    classifier = models.get_model(preset.backbone, norm_layer=nn.BatchNorm2d)
    if preset.backbone == "mobilenet_v2":
        return SingleMapBackbone(*classifier.features), classifier.last_channel, (32,)

    strides: tuple[int, ...]
    if preset.backbone == "mobilenet_v3_large":
        body, strides = classifier.features, (32, 32)
        taps = {str(index): body[index].out_channels for index in (13, 16)}
    else:
        stages = list(classifier.named_children())[:-2]  # all but the pooling and the classes
        body, strides = nn.Sequential(OrderedDict(stages)), (4, 8, 16, 32)
        taps = {f"layer{n}": classifier.fc.in_features >> (4 - n) for n in (1, 2, 3, 4)}
    return PyramidBackbone(body=body, taps=taps, norm=preset.fpn_norm), FPN_CHANNELS, strides


def _tiny_backbone() -> SingleMapBackbone:
    from torchvision.ops import Conv2dNormActivation

    return SingleMapBackbone(*(Conv2dNormActivation(i, o, stride=s) for i, o, s in _TINY_LAYERS))
