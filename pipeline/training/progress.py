"""What workers tell the driver, and how the driver shows it."""

import sys
from typing import NamedTuple

from tqdm import tqdm


class Stepped(NamedTuple):
    done: int
    total: int
    loss: float | None


Event = Stepped | str  # a string is a line for the user


class ProgressLine:
    """A bar on a terminal. In a log, one line every half minute."""

    def __init__(self) -> None:
        self.furthest = 0
        self._bar: tqdm | None = None

    def show(self, event: Event) -> None:
        if isinstance(event, str):
            tqdm.write(event, sys.stderr)
            return
        self.furthest = max(self.furthest, event.done)
        if self._bar is None or event.done < self._bar.n:  # a restart goes back to the last save
            self.close()
            self._bar = tqdm(
                total=event.total,
                initial=event.done,
                unit="step",
                smoothing=0.1,
                mininterval=0.2 if sys.stderr.isatty() else 30,
            )
        if event.loss is not None:
            self._bar.set_postfix_str(f"loss {event.loss:.3f}", refresh=False)
        self._bar.update(event.done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
