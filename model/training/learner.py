"""A model, its optimizer and its schedule."""

import math
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from model.cpu.winograd import apply_trainable_winograd
from model.faster_rcnn import FasterRCNN
from model.matcher import Targets
from model.precision import DTYPES, choose_precision
from model.roi_heads import BatchDetections
from model.training import speedups
from model.transform import ImageBatch
from model.weights.checkpoint import Checkpoint

WEIGHT_DECAY = 0.05
WARMUP_SHARE = 0.05
MAX_WARMUP_STEPS = 500
IMAGES_PER_PASS = {"cpu": 4, "cuda": 8}  # a larger batch takes several passes, not more memory


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """AdamW, warmed up to `learning_rate` and then lowered along a cosine over `steps`."""

    learning_rate: float
    steps: int
    from_scratch: bool = False  # every layer learns, and the backbone's BatchNorm is live

    def rate_at(self, step: int) -> float:
        warmup = min(MAX_WARMUP_STEPS, math.ceil(WARMUP_SHARE * self.steps))
        decay = (1 + math.cos(math.pi * step / self.steps)) / 2
        return self.learning_rate * min(1, (step + 1) / warmup) * decay


class Learner:
    """Trains a copy of `start`. In a torch process group, all members step together."""

    def __init__(
        self,
        start: Checkpoint,
        recipe: Recipe,
        *,
        device: torch.device | str,
        precision: str = "auto",
    ) -> None:
        self.start, self.recipe, self.device = start, recipe, torch.device(device)
        self.dtype = DTYPES[_training_precision(precision, self.device)]
        self.steps_done = 0
        self.model = _training_model(start, recipe, self.device)
        self._losses: nn.Module = _LossModule(self.model)
        self._world = distributed.get_world_size() if distributed.is_initialized() else 1
        if self._world > 1:
            self._losses = DistributedDataParallel(
                self._losses, broadcast_buffers=False, gradient_as_bucket_view=True
            )
        trained = [p for p in self.model.parameters() if p.requires_grad]
        groups = [
            {"params": [p for p in trained if p.ndim > 1], "weight_decay": WEIGHT_DECAY},
            {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(groups, fused=True)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.dtype == torch.float16)

    def step(self, batch: ImageBatch, targets: Targets, weights: Tensor) -> Tensor:
        """Take one step and return the [B, 4] losses, without waiting for the device.

        `weights` are each image's share in the step. Gradients add up over the images of the
        whole process group, so how a batch is split among its members does not change the step.
        """
        speedups.body_of(self.model).train(self.recipe.from_scratch)
        passes = math.ceil(len(weights) / IMAGES_PER_PASS[self.device.type])
        parts = (self._upload(part).tensor_split(passes) for part in (*batch, *targets, weights))
        losses = []
        for number, (*inputs, shares) in enumerate(zip(*parts, strict=True), 1):
            more_follow = self._world > 1 and number < passes
            with self._losses.no_sync() if more_follow else nullcontext():  # type: ignore[operator]
                with self._autocast():
                    each = self._losses(ImageBatch(*inputs[:3]), Targets(*inputs[3:]))
                total = (each.sum(1) * shares).sum() * self._world  # DDP takes the mean
                self.scaler.scale(total).backward()
            losses.append(each.detach())
        for group in self.optimizer.param_groups:
            group["lr"] = self.recipe.rate_at(self.steps_done)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.steps_done += 1
        return torch.cat(losses)

    @torch.no_grad()
    def detect(self, batch: ImageBatch) -> BatchDetections:
        with self._autocast():
            found = self.model.eval().detect(batch.to(self.device))
        return BatchDetections(*(part.cpu() for part in found))

    def share_statistics(self) -> None:
        """Give every member the first one's BatchNorm statistics, which are those saved."""
        for buffer in self.model.buffers() if self._world > 1 and self.recipe.from_scratch else ():
            distributed.broadcast(buffer, 0)

    def checkpoint(self) -> Checkpoint:
        weights = {k: v.to("cpu", copy=True) for k, v in self.model.state_dict().items()}
        return replace(self.start, weights=weights)

    def state_dict(self) -> dict[str, Any]:
        """What a `Learner` started from `checkpoint()` needs to carry on."""
        return {
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict(),
            "steps_done": self.steps_done,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        if state["scaler"]:  # empty if that run was not in fp16
            self.scaler.load_state_dict(state["scaler"])
        self.steps_done = state["steps_done"]

    def _autocast(self) -> torch.autocast:
        half = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if half else None, enabled=half)

    def _upload(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, non_blocking=True)


class _LossModule(nn.Module):
    """DDP watches only `forward`."""

    def __init__(self, model: FasterRCNN) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: ImageBatch, targets: Targets) -> Tensor:
        return torch.stack(self.model.losses(batch, targets), 1)


def _training_model(start: Checkpoint, recipe: Recipe, device: torch.device) -> FasterRCNN:
    """BatchNorm outside the body always keeps its statistics, so padded RoIs never enter them."""
    model = start.build().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    if device.type == "cpu":
        apply_trainable_winograd(model)
    speedups.apply_fp32_predictor(model, device)
    if not recipe.from_scratch:
        speedups.apply_frozen_stem(speedups.body_of(model))
        speedups.apply_frozen_batch_norm(speedups.body_of(model))
    return model


def _training_precision(precision: str, device: torch.device) -> str:
    """Gradients need bf16's range more than fp16's digits."""
    on_gpu = precision == "auto" and device.type == "cuda"
    if on_gpu and torch.cuda.is_bf16_supported(including_emulation=False):
        return "bf16"
    return choose_precision(precision, device)
