"""What is left to do, found in the background while work goes on."""

import pickle
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator

from pipeline import storage
from pipeline.sources import Catalog, Source
from pipeline.tables.index import Index

PAGES_AHEAD = 1000  # a million files, in about 100 MB
TASK_FILE_BYTES = 64 << 20


class Plan:
    """The counts are of work left, and are final once `complete` is set."""

    def __init__(self, catalog: Catalog, index: Index) -> None:
        self.loose = self.shards = self.shard_bytes = self.skipped = 0
        self.seconds = 0.0
        self.complete, self.cancelled = threading.Event(), threading.Event()
        self.error: Exception | None = None
        self._catalog, self._index = catalog, index
        self._decided = threading.Event()
        self._pages: queue.Queue[bytes] = queue.Queue(PAGES_AHEAD)
        threading.Thread(target=self._list, daemon=True).start()

    def has_work(self) -> bool:
        """Waits for the first piece of work, or for the end of the listing."""
        while not self._decided.wait(30):
            print(f"Listing: {self.skipped:,} images so far, all done earlier", file=sys.stderr)
        if self.error:
            raise self.error
        return bool(self.loose or self.shards)

    def tasks(self, size: Callable[[], int]) -> Iterator[list[Source]]:
        """Up to `size()` loose files, or one shard."""
        while not self.cancelled.is_set() and not (self.complete.is_set() and self._pages.empty()):
            try:
                page: list[Source] = pickle.loads(self._pages.get(timeout=0.05))
            except queue.Empty:
                continue
            task: list[Source] = []
            for source in page:
                if source.is_shard:
                    yield [source]
                    continue
                task.append(source)
                if len(task) >= size() or sum(file.size for file in task) >= TASK_FILE_BYTES:
                    yield task
                    task = []
            if task:
                yield task
        if self.error:
            raise self.error

    def _list(self) -> None:
        try:
            start = time.perf_counter()
            for page in self._catalog.pages(self._unfinished):
                shards = [max(source.size, 0) for source in page if source.is_shard]
                self.loose += len(page) - len(shards)
                self.shards += len(shards)
                self.shard_bytes += sum(shards)
                self.seconds += time.perf_counter() - start
                if self.cancelled.is_set() or (page and not self._put(pickle.dumps(page))):
                    return
                start = time.perf_counter()
        except Exception as error:
            self.error = error
        finally:
            self.complete.set()
            self._decided.set()

    def _put(self, page: bytes) -> bool:
        while not self.cancelled.is_set():
            try:
                self._pages.put(page, timeout=1)
            except queue.Full:
                continue
            self._decided.set()
            return True
        return False

    def _unfinished(self, files: list[storage.Entry]) -> list[storage.Entry]:
        files, done = self._index.split(files)
        self.skipped += done
        return files
