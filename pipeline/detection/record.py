"""What a run says about itself: its summary, its progress, and the record left in OUTPUT."""

import json
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from typing import Any
from uuid import uuid4

from pipeline import storage
from pipeline.tables.schema import RUNS


@dataclass
class Summary:
    """`processed`, `failed` and `skipped` count different images."""

    output: str
    processed: int = 0
    skipped: int = 0
    failed: int = 0
    detections: int = 0
    seconds: float = 0.0
    ignored: dict[str, int] = field(default_factory=dict)
    failures: dict[str, int] = field(default_factory=dict)  # by cause

    def __str__(self) -> str:
        lines = [
            f"{self.processed:,} processed, {self.skipped:,} skipped (done earlier), "
            f"{self.failed:,} failed: {self.detections:,} detections in {self.seconds:.1f} s"
        ]
        for title, counts in (("Failed", self.failures), ("Ignored", self.ignored)):
            if common := Counter(counts).most_common():
                shown = [f"{count:,} × {reason}" for reason, count in common[:6]]
                others = sum(count for _, count in common[6:])
                lines.append(f"{title}: {'; '.join(shown + [f'{others:,} more'] * bool(others))}")
        return "\n".join([*lines, f"Tables: {self.output}/images and {self.output}/detections"])


class Record:
    """The counts are of committed rows."""

    def __init__(self, output: str, **facts: Any) -> None:
        now = datetime.now(UTC)
        self.summary = Summary(output)
        self.facts = {"run": f"{now:%Y%m%dT%H%M%S.%f}-{uuid4().hex[:6]}", **facts}
        self.facts |= {"started": now.isoformat(timespec="seconds"), "workers": {}}
        self.time: dict[str, float] = defaultdict(float)
        self._start = time.perf_counter()

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.time[phase] += time.perf_counter() - start

    def mark_started(self) -> None:
        self.time["startup"] = time.perf_counter() - self._start  # until the first result

    def save(self, status: str, error: str | None = None) -> None:
        self.summary.seconds = round(time.perf_counter() - self._start, 2)
        phases = {phase: round(seconds, 3) for phase, seconds in self.time.items()}
        record = {**self.facts, "status": status, "error": error, **asdict(self.summary)}
        address = storage.join(self.summary.output, RUNS, f"{self.facts['run']}.json")
        storage.write(address, json.dumps(record | {"time": phases}, indent=1).encode())
