"""A detector that costs nothing, to test and time all that surrounds the model.

python -m benchmarks.trivial INPUT OUTPUT [--help]
"""

import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any

import model
from jobs import shell
from pipeline.detection import collecting, job
from pipeline.detection.recipe import Recipe

LABELS = {"labels": ["red", "green", "blue"], "label_ids": [7, 8, 90]}


class TrivialDetector:
    """Finds as many boxes as the image's width modulo 4, scored by its first pixel's channels."""

    batch_size = 8

    def __init__(
        self,
        min_size: int,
        max_size: int,
        delay: float = 0,
        fatal_width: int = 0,
        precision: str = "fp32",
    ) -> None:
        self.transform = model.Transform(min_size, max_size)
        self.precision, self.input_dtype = precision, model.input_dtype(precision)
        self.checkpoint = SimpleNamespace(**LABELS)
        self._delay, self._fatal_width = delay, fatal_width

    def stream(self, batches: Iterable[Any]) -> Iterator[Any]:
        import torch

        for pixels, _, original_sizes in batches:
            if self._fatal_width in original_sizes[:, 1]:
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(self._delay * len(pixels))
            corners = original_sizes.flip(1).float()[:, None].expand(-1, 3, -1)
            boxes = torch.cat([torch.zeros_like(corners), corners], 2)
            classes = torch.arange(1, 4).expand(len(pixels), -1)
            yield SimpleNamespace(
                boxes=boxes,
                scores=(pixels[:, 0, 0].float() + 3) / 8,  # rounds the same in any batch
                classes=classes,
                counts=original_sizes[:, 1] % 4,
            )


@dataclass(frozen=True, kw_only=True)
class TrivialRecipe(Recipe):
    min_size: int = 32
    max_size: int = 64
    precision: str = "fp32"
    device: str = "cpu"
    delay: float = 0  # seconds an image
    fatal_width: int = 0  # an image this wide kills the detector
    images_per_task: int = 64

    @cached_property
    def description(self) -> dict[str, Any]:
        names = ("min_size", "max_size", "precision", "score_threshold")
        return {"weights": "trivial", **LABELS} | {name: getattr(self, name) for name in names}

    def builder(self, device: str) -> Callable[[], TrivialDetector]:
        settings = self.min_size, self.max_size, self.delay, self.fatal_width
        precision = "fp16" if self.precision == "auto" else self.precision  # as on a GPU
        return partial(TrivialDetector, *settings, precision)

    request = None  # type: ignore[assignment]


def detect(
    input: str,
    output: str,
    min_size: int = 32,
    max_size: int = 64,
    precision: str = "fp32",
    delay: float = 0,
    commit_every: float = collecting.COMMIT_EVERY,
) -> None:
    collecting.COMMIT_EVERY = commit_every
    first = max(1, min(64, int(0.5 / delay))) if delay else 64
    recipe = TrivialRecipe(
        min_size=min_size,
        max_size=max_size,
        precision=precision,
        delay=delay,
        images_per_task=first,
    )
    shell.show(job.run(recipe, input, output, job.Settings()), as_json=True)


if __name__ == "__main__":
    shell.run(detect)
