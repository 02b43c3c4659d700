"""One writer per OUTPUT, from nothing but files that can be created only once.

Whoever created the highest-numbered lease file holds the lease, and rewrites that file every few
seconds. Others take over once it has stood still for a while, by their own clocks.
"""

import fcntl
import json
import os
import socket
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self
from uuid import uuid4

from pipeline import storage
from pipeline.errors import RunError, UsageError
from pipeline.retries import Missing
from pipeline.tables.schema import STATE

HEARTBEAT = 3.0  # seconds
EXPIRY = 40.0


class Lease:
    def __init__(self, output: str) -> None:
        self._output = output
        self._folder = storage.join(output, STATE, "lease")
        self._token = uuid4().hex
        self._ended = threading.Event()

    def __enter__(self) -> Self:
        with ExitStack() as self._cleanup:
            # The kernel drops this lock when we die, so a run on the same machine need not wait.
            self._cleanup.callback(_pulse(self._token).unlink, missing_ok=True)
            fcntl.flock(self._cleanup.enter_context(_pulse(self._token).open("w")), fcntl.LOCK_EX)
            self._acquire()
            heart = threading.Thread(target=self._beat, daemon=True)
            heart.start()
            self._cleanup.callback(self._release, heart)
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def held(self) -> bool:
        return max(self._numbers(), default=0) == self._number

    def check(self) -> None:
        if not self.held():
            raise RunError(f"another run took over {self._output} while this one was unresponsive")

    def _acquire(self) -> None:
        numbers = self._numbers()
        if numbers:
            self._await_end(max(numbers))
        self._number = max(numbers, default=0) + 1
        try:
            storage.write(self._address(self._number), self._note(), exclusive=True)
        except FileExistsError:
            # It may be our own write, whose answer was lost.
            if (holder := self._read(self._number)).get("token") != self._token:
                raise self._busy(holder) from None
        self.check()
        for number in numbers:
            storage.delete(self._address(number))

    def _await_end(self, number: int) -> None:
        holder = self._read(number)
        if not holder or holder["released"] or _died_here(holder["token"]):
            return
        notice = f"Another run holds {self._output}; waiting up to {EXPIRY:.0f} s for it to answer"
        print(notice, file=sys.stderr)
        deadline = time.monotonic() + EXPIRY
        while time.monotonic() < deadline:
            time.sleep(HEARTBEAT / 3)
            if (now := self._read(number)) != holder:
                if now.get("released"):
                    return
                raise self._busy(now)

    def _beat(self) -> None:
        while not self._ended.wait(HEARTBEAT):
            with suppress(RunError, UsageError):  # the next commit will meet it too
                storage.write(self._address(self._number), self._note())

    def _release(self, heart: threading.Thread) -> None:
        self._ended.set()
        heart.join()
        with suppress(RunError, UsageError):  # it expires anyway
            storage.write(self._address(self._number), self._note())

    def _note(self) -> bytes:
        note = {"token": self._token, "host": socket.gethostname(), "pid": os.getpid()}
        return json.dumps(note | {"time": time.time(), "released": self._ended.is_set()}).encode()

    def _read(self, number: int) -> dict[str, Any]:
        with suppress(Missing):
            return json.loads(storage.read(self._address(number)) or "{}")
        return {}

    def _busy(self, holder: dict[str, Any]) -> RunError:
        who = f" (process {holder['pid']} on {holder['host']})" if holder else ""
        return RunError(f"another run is writing to {self._output}{who}; nothing was changed")

    def _numbers(self) -> list[int]:
        return [int(name) for name in storage.names(self._folder) if name.isdecimal()]

    def _address(self, number: int) -> str:
        return storage.join(self._folder, str(number))


def _pulse(token: str) -> Path:
    return Path(tempfile.gettempdir(), f"rayrcnn-{int(token, 16):032x}.lock")


def _died_here(token: str) -> bool:
    try:
        with _pulse(token).open() as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _pulse(token).unlink()
    except OSError:
        return False
    return True
