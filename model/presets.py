"""The architectures and defaults, as data. Importing this costs nothing."""

from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Preset:
    """Everything about a Faster R-CNN that its weights do not record."""

    name: str
    backbone: Literal["resnet18", "resnet50", "mobilenet_v2", "mobilenet_v3_large", "tiny"]
    min_size: int = 800
    max_size: int = 1333

    fpn_norm: bool = False
    anchor_sizes: tuple[tuple[int, ...], ...] = ((32,), (64,), (128,), (256,), (512,))  # per level
    aspect_ratios: tuple[float, ...] = (0.5, 1.0, 2.0)

    rpn_convs: int = 1
    rpn_candidates: int = 1000  # per level, before NMS
    rpn_proposals: int = 1000  # per image, after NMS
    rpn_training_proposals: int = 2000  # both of those, in training
    rpn_score_threshold: float = 0.0
    rpn_nms_threshold: float = 0.7

    head_convs: int = 0  # with none, the box head is two linear layers
    head_width: int = 1024
    head_samples: int = 512  # per image, in training
    nms_threshold: float = 0.5
    max_detections: int = 100


_ALL_SIZES = (32, 64, 128, 256, 512)
_MOBILENET_V3 = Preset(
    name="fasterrcnn_mobilenet_v3_large_fpn",
    backbone="mobilenet_v3_large",
    anchor_sizes=(_ALL_SIZES,) * 3,
    rpn_score_threshold=0.05,
)

PRESETS = {
    preset.name: preset
    for preset in (
        Preset(name="fasterrcnn_resnet50_fpn", backbone="resnet50"),
        Preset(
            name="fasterrcnn_resnet50_fpn_v2",
            backbone="resnet50",
            fpn_norm=True,
            rpn_convs=2,
            head_convs=4,
        ),
        Preset(name="fasterrcnn_resnet18_fpn", backbone="resnet18"),
        _MOBILENET_V3,
        replace(
            _MOBILENET_V3,
            name="fasterrcnn_mobilenet_v3_large_320_fpn",
            min_size=320,
            max_size=640,
            rpn_candidates=150,
            rpn_proposals=150,
        ),
        Preset(name="fasterrcnn_mobilenet_v2", backbone="mobilenet_v2", anchor_sizes=(_ALL_SIZES,)),
        Preset(  # for the demo and for tests: it learns simple scenes from nothing in minutes
            name="fasterrcnn_tiny",
            backbone="tiny",
            min_size=192,
            max_size=320,
            anchor_sizes=((32, 56),),
            rpn_candidates=300,
            rpn_proposals=50,
            rpn_training_proposals=300,
            head_width=128,
            head_samples=64,
        ),
    )
}

# torchvision's COCO checkpoints, by preset. A name ends in the start of the file's SHA-256.
COCO_FILES = {
    "fasterrcnn_resnet50_fpn": "fasterrcnn_resnet50_fpn_coco-258fb6c6.pth",
    "fasterrcnn_resnet50_fpn_v2": "fasterrcnn_resnet50_fpn_v2_coco-dd69338a.pth",
    "fasterrcnn_mobilenet_v3_large_fpn": "fasterrcnn_mobilenet_v3_large_fpn-fb6a3cc7.pth",
    "fasterrcnn_mobilenet_v3_large_320_fpn": "fasterrcnn_mobilenet_v3_large_320_fpn-907ea3f9.pth",
}

DEFAULT_WEIGHTS = "fasterrcnn_resnet50_fpn_v2"
DEFAULT_SCORE_THRESHOLD = 0.05
PRECISIONS = ("auto", "fp32", "fp16", "bf16", "int8")
