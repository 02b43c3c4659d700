from contextlib import nullcontext
from dataclasses import asdict
from unittest.mock import patch

import pytest

from benchmarks.trivial import TrivialRecipe
from pipeline import retries, storage
from pipeline.detection import job
from pipeline.detection.inline import InlineFlow
from pipeline.detection.tasks import Task, unpack
from tests.support.proxy import proxy_to


@pytest.fixture(params=["disk", "s3"])
def root(request, tmp_path):
    """An empty folder, once of each kind."""
    return str(tmp_path) if request.param == "disk" else request.getfixturevalue("s3").url


@pytest.fixture
def proxy(s3, monkeypatch):
    """This process reaches the bucket through a proxy that the test controls."""

    def reconnect():
        storage._connect.cache_clear()
        type(s3.fs).clear_instance_cache()
        retries._answered.clear()

    with proxy_to(s3.endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        reconnect()
        yield proxy
        reconnect()


@pytest.fixture
def detect_on_ray(ray_cluster):
    return run_trivial


@pytest.fixture
def detect():
    """The whole job with the trivial detector, and a plain loop in Ray's place."""

    def run(*places, **options):
        with patch.object(job, "_flow", lambda *parts, **_: nullcontext(LoopFlow(*parts))):
            return run_trivial(*places, **options)

    return run


def run_trivial(input, output, **options):
    settings = {name: options.pop(name) for name in asdict(job.Settings()) if name in options}
    return job.run(TrivialRecipe(**options), input, output, job.Settings(**settings))


class LoopFlow(InlineFlow):
    def __init__(self, plan, recipe, ledger):
        super().__init__(plan, recipe)
        self._ledger = ledger

    def __iter__(self):
        for number, sources in enumerate(self._plan.tasks(lambda: 3)):
            tasks, (address, _, version, is_shard) = [Task.of(number, sources, 3)], sources[0]
            if is_shard:
                tasks = unpack(tasks[0], self._ledger.finished_in(address, version))
            for task in tasks:
                task = Task.from_block(task.to_block()).through(self._preprocess)
                yield Task.from_block(task.to_block()).through(self._detect)
