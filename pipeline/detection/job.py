"""`detect`: checks the call, finds what is left to do, has it done, and accounts for it."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from typing import Any

from pipeline import storage
from pipeline.detection import inline
from pipeline.detection.collecting import Collector, Stopped
from pipeline.detection.planning import Plan
from pipeline.detection.recipe import Recipe
from pipeline.detection.record import Record, Summary
from pipeline.errors import RunError, UsageError
from pipeline.sources import Catalog
from pipeline.tables.lease import Lease
from pipeline.tables.ledger import Ledger, check_same_model
from pipeline.tables.reading import Output
from pipeline.tables.schema import SCHEMAS, STATE

Place = str | os.PathLike[str]


class TooManyFailed(RunError):
    """The run finished, but over its budget of failed images."""

    def __init__(self, message: str, summary: Summary) -> None:
        super().__init__(message)
        self.summary = summary


@dataclass(frozen=True, kw_only=True)
class Settings:
    manifest: bool = False
    retry_failed: bool = False
    max_failed: float = 0.5
    stall_timeout: float = 900.0
    max_gpus: int | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.max_failed <= 1:
            raise UsageError(f"--max-failed is a share from 0 to 1, not {self.max_failed}")
        if self.max_gpus is not None and self.max_gpus < 1:
            raise UsageError("--max-gpus must be 1 or more; for none, give --device cpu")
        if not self.stall_timeout > 0:
            raise UsageError(f"--stall-timeout must be over 0 seconds, not {self.stall_timeout}")


def detect(input: Place, output: Place, **options: Any) -> Summary:
    """Detect objects in each image of `input` that the tables in `output` do not have yet.

    `options` are those of `rayrcnn detect`, with underscores: the fields of `Recipe` and
    `Settings`. Raises UsageError for a wrong call, and RunError for a run that failed.
    """
    settings = {name: options.pop(name) for name in asdict(Settings()) if name in options}
    return run(Recipe(**options), input, output, Settings(**settings))


def run(recipe: Recipe, input: Place, output: Place, settings: Settings) -> Summary:
    source, tables = storage.canonical(input), Output(output)
    record = Record(tables.folder, input=source, settings=asdict(settings))
    ours = [storage.join(tables.folder, name) for name in (*SCHEMAS, STATE)]
    if source == tables.folder or source in ours:
        raise UsageError(
            f"the tables would be written among the images in {source}: choose another OUTPUT"
        )
    catalog = Catalog(source, manifest=settings.manifest, exclude=tables.folder)
    last_run = next(iter(tables.runs(last=1)), {})
    description = _describe(recipe, tables, last_run)
    record.facts |= {"request": recipe.request, "model": description}
    record.facts["settings"]["device"] = recipe.device

    with Lease(tables.folder) as lease, _recorded(record):
        with record.timing("planning"):
            ledger = Ledger(tables, lease, description, retry_failed=settings.retry_failed)
        plan = Plan(catalog, ledger.index)
        collector = Collector(ledger, plan, record)
        try:
            if plan.has_work():
                check_same_model(tables.folder, description, recipe.description)
                # If the last run died, an image may have killed it. Ray can tell which.
                isolate = last_run.get("status") == "running"
                with _flow(
                    plan, recipe, ledger, isolate=isolate, max_gpus=settings.max_gpus
                ) as flow:
                    record.facts["workers"] = flow.workers
                    record.save("running")
                    collector.collect(flow, settings.stall_timeout)
        finally:
            plan.cancelled.set()
            record.time["planning"] += plan.seconds
            record.summary.skipped = plan.skipped + collector.skipped
            record.summary.ignored = dict(Counter(dict(catalog.ignored)) + collector.ignored)
        with record.timing("merging"):
            ledger.merge_small_parts()
        _judge(record.summary, source, settings.max_failed)
    return record.summary


def _describe(recipe: Recipe, tables: Output, last_run: dict[str, Any]) -> dict[str, Any]:
    """The model's description, which must be that of the rows already there."""
    part = min(tables.listed("images"), default=None)
    if part and recipe.request and last_run.get("request") == recipe.request:
        return last_run["model"]  # saves loading the weights; the ledger checks each part
    description = recipe.description
    with suppress(FileNotFoundError, RunError):  # merged away meanwhile, or left to the ledger
        if part:
            check_same_model(tables.folder, tables.model_of(part), description)
    return description


@contextmanager
def _flow(
    plan: Plan, recipe: Recipe, ledger: Ledger, *, isolate: bool, max_gpus: int | None
) -> Iterator[Any]:
    plan.complete.wait(0.2)  # a short listing's total helps to size the run
    if inline.suits(plan) and not isolate:
        yield inline.InlineFlow(plan, recipe)
        return
    from pipeline.cluster import connect

    with connect():
        from pipeline.detection.flow import RayFlow

        with RayFlow(plan, recipe, ledger.finished_in, max_gpus) as flow:
            yield flow


@contextmanager
def _recorded(record: Record) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        stopped = isinstance(error, Stopped | KeyboardInterrupt | SystemExit)
        with suppress(RunError, UsageError):  # the first error says more
            record.save("stopped" if stopped else "failed", str(error) or type(error).__name__)
        raise
    record.save("finished")


def _judge(summary: Summary, source: str, max_failed: float) -> None:
    total = summary.processed + summary.failed
    if not total and not summary.skipped:
        found = ", ".join(
            f"{n:,} × {reason}" for reason, n in Counter(summary.ignored).most_common(4)
        )
        raise UsageError(f"no images in {source}" + f" (ignored: {found})" * bool(found))
    if summary.failed > max_failed * total:
        raise TooManyFailed(
            f"{summary.failed:,} of {total:,} images failed, which is over --max-failed "
            f"{max_failed:g}; the images table has each cause, and --retry-failed tries them again",
            summary,
        )
