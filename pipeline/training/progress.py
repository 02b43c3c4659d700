"""What workers tell the driver, and how the driver shows it."""

import sys
from typing import NamedTuple

from tqdm import tqdm

from pipeline.progress import Progress


class Stepped(NamedTuple):
    done: int
    total: int
    loss: float | None


Event = Stepped | str  # a string is a line for the user


class ProgressLine:
    def __init__(self) -> None:
        self.furthest = self._done = 0
        self._progress: Progress | None = None

    def show(self, event: Event) -> None:
        if isinstance(event, str):
            tqdm.write(event, sys.stderr)
            return
        if self._progress is None or event.done < self._done:  # a restart goes back to a save
            self.close()
            self._progress = Progress("steps", event.done)
        self.furthest, self._done = max(self.furthest, event.done), event.done
        note = "" if event.loss is None else f"loss {event.loss:.3f}"
        self._progress.show(event.done, event.total, note)

    def close(self) -> None:
        if self._progress:
            self._progress.close()
