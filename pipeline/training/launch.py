"""Run the workers with Ray Train, and start them again from the last save when one is lost."""

import ipaddress
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass
from threading import Thread

import ray
import torch
from ray.train import RunConfig, ScalingConfig, TrainingFailedError
from ray.train.torch import TorchConfig, TorchTrainer, get_device
from ray.util.queue import Empty, Queue

import model
from pipeline.cluster import silenced
from pipeline.datasets import Dataset
from pipeline.errors import RunError, UsageError
from pipeline.tables.lease import EXPIRY, Lease
from pipeline.training.folder import RunFolder
from pipeline.training.placement import Placement
from pipeline.training.progress import ProgressLine
from pipeline.training.rendezvous import FileRendezvous
from pipeline.training.settings import Settings

MAX_FRUITLESS_ATTEMPTS = 3


@dataclass(frozen=True)
class Job:
    folder: RunFolder
    settings: Settings
    train: Dataset
    val: Dataset | None
    placement: Placement
    precision: str


def launch(job: Job, lease: Lease) -> None:
    """Return once the run is complete.

    Ray Train's own retries count all failures alike. Here a run may lose any number of spot
    nodes while it gets further, and an error that would only recur ends it at once.
    """
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    events = Queue(actor_options={"num_cpus": 0, "label_selector": here})
    fruitless = 0
    try:
        with silenced("ray.train"), closing(ProgressLine()) as progress:
            while True:
                furthest = progress.furthest
                if (cause := _attempt(job, lease, events, progress)) is None:
                    return
                fruitless = 0 if progress.furthest > furthest else fruitless + 1
                if fruitless == MAX_FRUITLESS_ATTEMPTS:
                    raise RunError(f"training failed {fruitless} times in a row: {cause}")
                progress.show(f"a worker failed ({cause}); resuming from the last save")
    finally:
        events.shutdown(force=True)  # which also stops workers that an interrupt left running


def _attempt(job: Job, lease: Lease, events: Queue, progress: ProgressLine) -> str | None:
    """Train until done, or until a failure whose cause is returned."""
    # Ray Train wants storage of its own, but RUN holds everything that is kept.
    session = ray._private.worker.global_worker.node.get_session_dir_path()
    with tempfile.TemporaryDirectory(dir=session, ignore_cleanup_errors=True) as scratch:
        fitting = _in_background(_trainer(job, events, scratch).fit)
        checked, started = time.monotonic(), False
        while not (fitting.done() and events.empty()):
            with suppress(Empty):
                progress.show(events.get(timeout=0.5))
                started = True
            if time.monotonic() - checked > EXPIRY:
                checked = time.monotonic()
                lease.check()
                if not started:
                    progress.show(f"waiting for a worker with {job.placement.resources}")
    try:
        fitting.result()
    except TrainingFailedError as error:
        causes = list(getattr(error, "worker_failures", {}).values()) or [error]
        for cause in causes:
            if isinstance(cause, UsageError | RunError):
                raise cause from None
        return f"{type(causes[0]).__name__}: {str(causes[0]).strip()}".splitlines()[0]
    return None


def _trainer(job: Job, events: Queue, scratch: str) -> TorchTrainer:
    placement = job.placement
    backend = "nccl" if placement.gpu else "gloo"
    on_loopback = ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback
    return TorchTrainer(
        lambda: _work(job, events),
        torch_config=FileRendezvous(backend, folder=scratch)
        if on_loopback
        else TorchConfig(backend),
        scaling_config=ScalingConfig(
            # Any number of workers takes the same steps, so go on with those that there are.
            num_workers=(1, placement.workers) if placement.workers > 1 else 1,  # type: ignore[arg-type]
            use_gpu=placement.gpu,
            resources_per_worker=placement.resources,
        ),
        run_config=RunConfig(name="rayrcnn", storage_path=scratch),
    )


def _work(job: Job, events: Queue) -> None:
    # Imported here, since Ray Train's controller loads this module too.
    from pipeline.training.feed import feed
    from pipeline.training.loop import Loop

    placement = job.placement
    if not placement.gpu:
        model.keep_freed_memory()
    torch.set_num_threads(placement.threads)
    device = get_device() if placement.gpu else "cpu"
    run = (job.folder, job.settings, job.train, job.val)
    loop = Loop(*run, device=device, precision=job.precision, tell=events.put)
    if loop.leads:
        count, kind = loop.loader.workers, "GPU" if placement.gpu else "CPU"
        events.put(f"{kind} workers: {count} of {placement.workers}")
    loop.run(feed(loop.loader, loop.remaining, actors=placement.loaders, pinned=placement.gpu))


def _in_background(function: Callable[[], object]) -> Future[object]:
    """On the main thread, `fit` would take over Ctrl-C and answer it with exit code 0."""
    outcome: Future[object] = Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    Thread(target=run, daemon=True).start()
    return outcome
