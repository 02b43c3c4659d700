"""How far a job has come, on stderr."""

import sys
import time

from tqdm import tqdm

LOG_EVERY = 30.0  # seconds, where stderr is no terminal


class Progress:
    """A bar on a terminal, and a line now and then in a log."""

    def __init__(self, unit: str = "images", done: int = 0) -> None:
        self._unit = f" {unit}"
        self._bar = tqdm(initial=done, unit=self._unit, disable=None, leave=False, smoothing=0.05)
        self._logged = time.monotonic()
        self._first: tuple[float, int] | None = None  # start-up is no part of the rate

    def show(self, done: int, total: int | None, note: str = "") -> None:
        now = time.monotonic()
        if done and not self._first:
            self._first = now, done
        if not self._bar.disable:
            self._bar.total = total
            self._bar.set_postfix_str(note, refresh=False)
            self._bar.update(done - self._bar.n)
        elif now - self._logged > LOG_EVERY:
            self._logged, (since, before) = now, self._first or (now, 0)
            layout = "{n:,} of {total:,}{unit}, {rate_noinv_fmt}, {remaining} left{postfix}"
            line = tqdm.format_meter(
                done,
                total,
                now - since,
                unit=self._unit,
                postfix=note,
                initial=before,
                bar_format=layout if total else "{n:,}{unit}, {rate_noinv_fmt}",
            )
            print(line if done else "Waiting for the first results", file=sys.stderr)

    def close(self) -> None:
        self._bar.close()
