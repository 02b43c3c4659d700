"""Nights of detection under seeded faults, on an S3 server and a Ray of three nodes.

Each night the bucket grows and changes. One run is left alone. Another is killed, starved and cut
off, and rerun until it ends. Their tables must be equal, and a DuckDB glob that runs all the
while must never see a duplicate. The server is SeaweedFS if `weed` is on PATH, and else moto.

    python -m benchmarks.chaos [--faults 100] [--seed 0]
"""

import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, deque
from contextlib import ExitStack, suppress
from itertools import count, cycle, islice
from pathlib import Path

import psutil
import s3fs
import typer

from pipeline.loopback import LoopbackCluster
from tests.support.buckets import contents, duplicates, parquet_of, photo, photos, tar_of
from tests.support.nodes import several_nodes
from tests.support.proxy import BUSY, CUT_ANSWER, CUT_REQUEST, Proxy, Request, proxy_to
from tests.support.s3 import S3_ENVIRONMENT, s3_server

DRIVER, BETWEEN, MERGING = "kill driver", "kill driver between writes", "kill driver in a merge"
DETECTOR, PREPROCESSOR, NODE = "kill Detector", "kill Preprocessor", "kill node"
NETWORK = (BUSY, CUT_REQUEST, CUT_ANSWER)  # each hits a burst of up to 12 requests
MIX = (BETWEEN, DETECTOR, PREPROCESSOR, NODE, *NETWORK, DRIVER, DETECTOR, PREPROCESSOR, *NETWORK)
INPUT, CALM, STORMY = "s3://chaos/in", "s3://chaos/calm", "s3://chaos/stormy"


class Storm:
    """Strikes at the driver's commits, as the proxy sees them, so that work is always in flight."""

    def __init__(self, faults: int, seed: int, cluster: LoopbackCluster, nodes: list) -> None:
        self.chance, self.cluster, self.nodes = random.Random(seed), cluster, nodes
        planned = list(islice(cycle(MIX), faults))
        self.planned = deque(self.chance.sample(planned, len(planned)))
        self.struck: Counter[str] = Counter()
        self.burst: deque[str | None] = deque()
        self.driver: subprocess.Popen | None = None
        self.committed = threading.Event()
        self.between = self.in_merge = False
        self.countdown: int | None = None

    def judge(self, request: Request) -> str | None:
        commit = request.method == "PUT" and "/stormy/images/" in request.path
        if self.countdown is not None and request.method != "GET" and "/part-" in request.path:
            self.countdown -= 1
            if self.countdown < 0:
                self.countdown, self.in_merge = None, False
                return self.kill_driver(MERGING)
        elif self.in_merge and (merged := request.body.count(b'"part-')) > 1:
            self.countdown = self.chance.randrange(2 * merged + 4)  # any of its remaining steps
        elif commit and self.between:
            self.between = False
            return self.kill_driver(BETWEEN)
        if commit:
            self.committed.set()
        return self.burst.popleft() if self.burst else None

    def kill_driver(self, fault: str) -> str:
        self.driver.kill()
        self.struck[fault] += 1
        return CUT_REQUEST

    def strike(self) -> None:
        if not self.planned or self.between or self.burst or self.driver.poll() is not None:
            return
        fault = self.planned.popleft()
        if fault == BETWEEN:
            self.between = True
        elif fault == DRIVER:
            self.kill_driver(fault)
        elif fault in NETWORK:
            self.burst.extend(self.chance.choices([fault, None], k=self.chance.randrange(12)))
            self.burst.append(fault)
            self.struck[fault] += 1
        elif fault == NODE:
            self.cluster.kill_node(self.nodes.pop(self.chance.randrange(len(self.nodes))))
            self.nodes.append(self.cluster.add_node(num_cpus=1, object_store_memory=300 << 20))
            self.struck[fault] += 1
        elif victims := actors(fault.removeprefix("kill ")):
            self.chance.choice(victims).kill()
            self.struck[fault] += 1
        else:
            self.planned.append(fault)  # they are all still restarting

    def weather_a_night(self, proxy: Proxy) -> int:
        """Rerun until a run ends by itself. Returns how many runs that took."""
        self.in_merge, proxy.judge = True, self.judge
        runs = 0
        while True:
            runs += 1
            self.driver = start(STORMY, "--delay=0.05", "--commit-every=0.5")
            while self.driver.poll() is None:
                if self.committed.wait(0.1):
                    self.committed.clear()
                    self.strike()
            self.committed.clear()
            if self.driver.returncode == 0:
                proxy.judge, self.countdown = lambda _: None, None
                return runs
            if self.driver.returncode > 0:
                sys.exit("a run failed, where it should have ridden the faults out")


def actors(kind: str) -> list[psutil.Process]:
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found += [process] if f"MapBatches({kind})" in "".join(process.cmdline()) else []
    return found


def start(output: str, *options: str) -> subprocess.Popen:
    command = [sys.executable, "-m", "benchmarks.trivial", INPUT, output, *options]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL)


def change_bucket(fs: s3fs.S3FileSystem, night: int, chance: random.Random) -> None:
    def some(count: int) -> list[int]:
        return chance.sample(range(60_000), count)

    for key in chance.sample(old := sorted(fs.glob(f"{INPUT}/*/*.png")), min(len(old), 10)):
        fs.pipe_file(key, photo(*some(1))) if chance.random() < 0.7 else fs.rm_file(key)
    files = photos(some(250), f"{night}/{{}}.png") | {
        f"{night}/a.tar": tar_of(photos(some(150))),
        f"{night}/b.tar.gz": tar_of(photos(some(150)), "w:gz"),
        f"{night}/c.parquet": parquet_of(image=[*map(photo, some(100))]),
        f"{night}/cut.tar": tar_of(photos(some(30)))[:20_000],
        f"{night}/bad.jpg": b"<html>",
        "changes-nightly.tar": tar_of(photos(range(night, night + 50))),
    }
    fs.pipe({f"{INPUT}/{name}": data for name, data in files.items()})


def main(faults: int = 100, seed: int = 0) -> None:
    os.environ.update(S3_ENVIRONMENT)
    began, seen, globs, ended = time.monotonic(), [], count(), threading.Event()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        endpoint = stack.enter_context(s3_server(folder))
        fs = s3fs.S3FileSystem(endpoint_url=endpoint, use_listings_cache=False)
        fs.mkdir("chaos")
        proxy = stack.enter_context(proxy_to(endpoint))
        os.environ["AWS_ENDPOINT_URL"] = proxy.endpoint
        storm = Storm(faults, seed, *stack.enter_context(several_nodes(1, 1)))

        def watch() -> None:
            while not ended.wait(1):
                seen.extend(duplicates(STORMY, fs))
                next(globs)

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        for night in count(1):
            change_bucket(fs, night, random.Random(f"{seed} {night}"))
            if start(CALM).wait():
                sys.exit("the undisturbed run failed")
            runs = storm.weather_a_night(proxy)
            expected = contents(CALM, fs)
            if seen or not watcher.is_alive():
                sys.exit(f"night {night}: a glob failed, or saw these twice: {seen[:3]}")
            for calm, stormy in zip(expected, contents(STORMY, fs), strict=True):
                if calm != stormy:
                    sys.exit(f"night {night}: these rows differ: {[*{*calm} ^ {*stormy}][:6]}")
            total, rows = storm.struck.total(), len(expected[0])
            print(
                f"night {night}: {runs} runs, {total} faults so far, {rows} images equal",
                flush=True,
            )
            if not storm.planned and not storm.between:
                break
        ended.set()
        watcher.join()
    for fault, times in sorted(storm.struck.items()):
        print(f"{times:4}  {fault}")
    print(f"No duplicate in {next(globs)} globs; {time.monotonic() - began:.0f} s")


if __name__ == "__main__":
    typer.run(main)
