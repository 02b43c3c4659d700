"""What each worker does. It needs no Ray: alone or in a torch process group, it is the same."""

import time
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from model import Learner, Losses, Recipe
from pipeline.datasets import Dataset
from pipeline.errors import RunError
from pipeline.metrics import Predictions, coco_metrics
from pipeline.training.folder import RunFolder, State
from pipeline.training.loading import Loader, Work
from pipeline.training.order import Order
from pipeline.training.progress import Event, Stepped
from pipeline.training.settings import Settings

SECONDS_BETWEEN_SAVES = 300
_STEPS_BETWEEN_CHECKS = {"cpu": 1, "cuda": 20}  # reading a loss makes the host wait for a GPU


class Loop:
    """Carries on from the state in `folder`. Only the first worker writes, and calls `tell`."""

    def __init__(
        self,
        folder: RunFolder,
        settings: Settings,
        train: Dataset,
        val: Dataset | None,
        *,
        device: torch.device | str = "cpu",
        precision: str = "auto",
        tell: Callable[[Event], object],
    ) -> None:
        grouped = distributed.is_initialized()
        rank, workers = (
            (distributed.get_rank(), distributed.get_world_size()) if grouped else (0, 1)
        )
        self.folder, self.leads = folder, rank == 0
        self.tell = tell if self.leads else lambda _: None
        start, progress, self.history = folder.load(settings)
        recipe = Recipe(
            learning_rate=settings.learning_rate,
            steps=Order(train, settings).steps,
            from_scratch=settings.init == "random",
        )
        self.learner = Learner(start, recipe, device=device, precision=precision)
        if progress:
            self.learner.load_state_dict(progress)
        self.loader = Loader(
            train, val, settings, rank=rank, workers=workers, dtype=self.learner.dtype
        )
        self._images = len(train) + len(val or ())
        self._scalars: list[tuple[int, str, float]] = []
        self._saved_at = time.monotonic()

    @property
    def remaining(self) -> range:
        """The indices into `loader` of the works that `run` takes."""
        return self.loader.remaining(self.learner.steps_done)

    def run(self, works: Iterator[Work]) -> None:
        per_epoch, at_once = self.loader.order.steps_per_epoch, self._steps_between_checks
        self._tell_progress()
        while self.learner.steps_done < self.learner.recipe.steps:
            left = per_epoch - self.learner.steps_done % per_epoch
            save_is_due = self._check(
                [self._step(work) for work in islice(works, min(left, at_once))]
            )
            if left <= at_once:
                self._end_epoch(islice(works, len(self.loader.validation)))
            elif save_is_due:
                self._save(is_best=False)
        if self.leads:  # in case the last attempt died between the state and this
            self.folder.write_history(self.history)

    @property
    def _steps_between_checks(self) -> int:
        return _STEPS_BETWEEN_CHECKS[self.learner.device.type]

    def _step(self, work: Work) -> tuple[list[int], Tensor, Tensor, dict[str, str]]:
        assert work.targets
        losses = self.learner.step(work.batch, work.targets, work.shares)
        return work.images, work.shares, losses, work.unreadable

    def _check(self, steps: list[tuple[list[int], Tensor, Tensor, dict[str, str]]]) -> bool:
        """Log the latest steps of all workers, or stop at a broken one. Is it time to save?"""
        own = [(i, shares.numpy(), losses.cpu().numpy(), bad) for i, shares, losses, bad in steps]
        is_due = time.monotonic() - self._saved_at > SECONDS_BETWEEN_SAVES
        everyone, dues = zip(*_gather((own, is_due)), strict=True)
        first = self.learner.steps_done - len(steps) + 1
        for step, parts in enumerate(zip(*everyone, strict=True), first):
            *columns, unreadable = zip(*parts, strict=True)
            images, shares, losses = map(np.concatenate, columns)
            self._note_unreadable(unreadable)
            if len(broken := np.unique(images[~np.isfinite(losses).all(1)])):
                names = ", ".join(self.loader.train.images[image] for image in broken)
                raise RunError(
                    f"the loss is not finite at step {step}, on {names}; check these images and "
                    "their labels, or try a new RUN with a lower --learning-rate"
                )
            means = (shares @ losses / (shares.sum() or 1)).tolist()
            self.history.losses.append(sum(means))
            self._log(step, "loss/", total=sum(means), **Losses(*means)._asdict())
            self._log(step, "", learning_rate=self.learner.recipe.rate_at(step - 1))
        self._tell_progress()
        return any(dues)

    def _end_epoch(self, validation: Iterator[Work]) -> None:
        self.learner.share_statistics()
        found = _gather([self._detect(work) for work in validation])
        history, loss = self.history, float(np.mean(self.history.losses))
        epoch: dict[str, Any] = {"epoch": len(history.epochs) + 1, "loss": loss}
        epoch |= {"ap": None, "ap50": None}
        line = f"epoch {epoch['epoch']}/{self.loader.settings.epochs}: loss {loss:.3f}"
        if self.leads and self.loader.val:
            *columns, unreadable = zip(*(batch for own in found for batch in own), strict=True)
            self._note_unreadable(unreadable)
            images, boxes, scores, classes = map(np.concatenate, columns)
            predictions = Predictions(images, boxes, scores, classes, self.loader.settings.labels)
            metrics = coco_metrics(self.loader.val, predictions)
            epoch |= {"ap": metrics.ap, "ap50": metrics.ap50}
            self._log(self.learner.steps_done, "validation/", ap=metrics.ap, ap50=metrics.ap50)
            line += f", AP {100 * metrics.ap:.1f}, AP50 {100 * metrics.ap50:.1f}"
        history.epochs.append(epoch)
        history.losses = []
        self._save(is_best=history.best is epoch)
        self.tell(line)

    def _detect(self, work: Work) -> tuple[Any, ...]:
        """The columns of `Predictions`, and the images that could not be read."""
        found = self.learner.detect(work.batch)
        real = torch.arange(found.scores.shape[1]) < (found.counts * work.shares)[:, None]
        images = torch.tensor(work.images)[:, None].expand_as(real)
        columns = (images, found.boxes, found.scores, found.classes)
        return *(column[real].numpy() for column in columns), work.unreadable

    def _save(self, *, is_best: bool) -> None:
        if self.leads:
            checkpoint = self.learner.checkpoint()
            if not all(tensor.isfinite().all() for tensor in checkpoint.weights.values()):
                raise RunError(
                    f"the weights are not finite after step {self.learner.steps_done}; "
                    "try a new RUN with a lower --learning-rate"
                )
            self.folder.write_scalars(self._scalars)
            state = State(checkpoint, self.learner.state_dict(), self.history)
            self.folder.save(state, is_best=is_best)
        self._scalars, self._saved_at = [], time.monotonic()

    def _note_unreadable(self, parts: tuple[dict[str, str], ...]) -> None:
        for image, cause in (item for part in parts for item in part.items()):
            if image not in self.history.unreadable:
                self.history.unreadable[image] = cause
                self.tell(f"leaving out {image}: {cause}")
                if 2 * len(self.history.unreadable) > self._images:
                    raise RunError(f"most images do not decode, such as {image}: {cause}")

    def _log(self, step: int, group: str, **values: float) -> None:
        self._scalars += [(step, group + name, value) for name, value in values.items()]

    def _tell_progress(self) -> None:
        recent = self.history.losses[-20:]
        loss = float(np.mean(recent)) if recent else None
        self.tell(Stepped(self.learner.steps_done, self.learner.recipe.steps, loss))


def _gather(own: Any) -> list[Any]:
    """Every worker's `own`, for every worker."""
    if not distributed.is_initialized():
        return [own]
    everyone = [None] * distributed.get_world_size()
    distributed.all_gather_object(everyone, own)
    return everyone
