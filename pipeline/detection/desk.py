"""The actor where the driver and the stages meet. It imports nothing heavy, so it starts fast."""

import asyncio
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any


class Desk:
    def __init__(self) -> None:
        self._tasks: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._attempts = _Recent(100_000)
        self._finished = _Recent(1_000)

    async def put(self, task: bytes | None, ticket: int = 0, finished: Any = None) -> None:
        """None ends the run. `finished` are the images to skip in this ticket's shard."""
        if finished:
            self._finished[ticket] = finished
        self._tasks.put_nowait(task)

    async def take(self) -> list[bytes | None]:
        first = await self._tasks.get()
        return [first, *(self._tasks.get_nowait() for _ in range(self._tasks.qsize()))]

    async def finished(self, ticket: int) -> Any:
        return self._finished[ticket]

    async def enter(self, work: Hashable) -> int:
        """How many times this was entered before and not left."""
        before = self._attempts.get(work, 0)
        self._attempts[work] = before + 1
        return before

    async def leave(self, work: Hashable) -> None:
        self._attempts.pop(work, None)


class _Recent(OrderedDict[Hashable, Any]):
    def __init__(self, limit: int) -> None:
        super().__init__()
        self._limit = limit

    def __setitem__(self, key: Hashable, value: Any) -> None:
        super().__setitem__(key, value)
        if len(self) > self._limit:
            self.popitem(last=False)
