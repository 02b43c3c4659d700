"""The losses of both stages, for each image: sums over its S samples, divided by their number."""

from typing import NamedTuple

from torch import Tensor
from torch.nn import functional as F

from model.matcher import BACKGROUND, IGNORED


class Losses(NamedTuple):
    """Each is [B]. An image's losses are those that torchvision gives it alone."""

    objectness: Tensor
    rpn_box: Tensor
    classifier: Tensor
    box: Tensor


def objectness_loss(logits: Tensor, classes: Tensor) -> Tensor:
    is_object = (classes > BACKGROUND).float()
    errors = F.binary_cross_entropy_with_logits(logits.float(), is_object, reduction="none")
    return _per_sample(errors, classes)


def classifier_loss(logits: Tensor, classes: Tensor) -> Tensor:
    errors = F.cross_entropy(logits.float().mT, classes, ignore_index=IGNORED, reduction="none")
    return _per_sample(errors, classes)


def box_loss(deltas: Tensor, wanted: Tensor, classes: Tensor) -> Tensor:
    """Only objects count. What `wanted` holds for other samples need not be finite."""
    errors = (deltas.float() - wanted).where(classes[..., None] > BACKGROUND, 0)
    errors = F.smooth_l1_loss(errors, errors.new_zeros(errors.shape), beta=1 / 9, reduction="none")
    return _per_sample(errors.sum(-1), classes)


def _per_sample(errors: Tensor, classes: Tensor) -> Tensor:
    real = classes != IGNORED
    return errors.where(real, 0).sum(1) / real.sum(1).clamp(min=1)
