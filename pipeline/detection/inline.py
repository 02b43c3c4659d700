"""Runs a few images in this process, since Ray would take longer to start than they take."""

import os
import sys
from collections.abc import Iterator

import model
from pipeline.detection.planning import Plan
from pipeline.detection.recipe import Recipe
from pipeline.detection.tasks import Task
from pipeline.errors import UsageError

MAX_IMAGES = 8


def suits(plan: Plan) -> bool:
    ray = sys.modules.get("ray")
    has_cluster = os.environ.get("RAY_ADDRESS") or (ray and ray.is_initialized())
    small = plan.complete.is_set() and not plan.shards and plan.loose <= MAX_IMAGES
    return small and not has_cluster


class InlineFlow:
    def __init__(self, plan: Plan, recipe: Recipe) -> None:
        from pipeline.detection.detecting import DetectStage
        from pipeline.detection.preprocessing import PreprocessStage

        try:
            device = model.choose_device(recipe.usable_device).type
            self._detect = DetectStage(recipe.builder(device)())
        except ValueError as error:
            raise UsageError(str(error)) from error
        self._preprocess = PreprocessStage(**recipe.preprocessing(device))
        self._plan, self._current = plan, ""
        self.workers = {"device": device}

    def __iter__(self) -> Iterator[Task]:
        for number, sources in enumerate(self._plan.tasks(lambda: 1)):
            task, self._current = Task.of(number, sources, 1), sources[0].address
            yield task.through(self._preprocess).through(self._detect)

    def waiting_for(self) -> str:
        return self._current

    def resources(self) -> str:
        return "it runs in this process"
