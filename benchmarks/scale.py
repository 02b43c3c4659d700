"""All that surrounds the model, with a trivial detector in its place.

python -m benchmarks.scale throughput PHOTOS    beside Ray Data's readers, from an S3 server
python -m benchmarks.scale memory               at 10,000 and 100,000 images
python -m benchmarks.scale planning             10 million keys against 9.9 million finished
python -m benchmarks.scale commit               images a second into the tables on S3
"""

import os
import resource
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import s3fs

import pipeline
from benchmarks.end_to_end import run
from jobs import shell
from pipeline import storage
from pipeline.detection.collecting import Collector
from pipeline.detection.planning import Plan
from pipeline.detection.record import Record
from pipeline.detection.tasks import Note, Task
from pipeline.sources import Catalog
from pipeline.tables import DETECTIONS, IMAGES, Output
from pipeline.tables.lease import Lease
from pipeline.tables.ledger import PART_IMAGES, Ledger
from pipeline.tables.writing import write_part
from tests.support.buckets import photo, query
from tests.support.proxy import proxy_to
from tests.support.s3 import S3_ENVIRONMENT, s3_server

MODEL = {"weights": "trivial"}


@contextmanager
def bucket() -> Iterator[s3fs.S3FileSystem]:
    os.environ.update(S3_ENVIRONMENT)
    with tempfile.TemporaryDirectory() as folder, s3_server(Path(folder)):
        fs = s3fs.S3FileSystem(use_listings_cache=False)
        fs.mkdir("scale")
        fs.pipe_file("scale/first", os.urandom(8 << 20))  # SeaweedFS takes seconds to make a volume
        yield fs


def throughput(photos: Path, images: int = 4000, delay_ms: int = 0) -> None:
    """Images a second at 800/1333, for the whole process and in the steady state.

    The steady rate leaves out the time of the same command on a fifth of the images.
    """
    files = cycle(path.read_bytes() for path in sorted(photos.glob("*.jpg")))
    counts = {"few": images // 5, "all": images}
    with bucket() as fs, proxy_to(os.environ["AWS_ENDPOINT_URL"], delay_ms / 1000) as proxy:
        for name, count in counts.items():
            folder = f"s3://scale/{name}"
            fs.pipe(
                {f"{folder}/loose/{i:06}.jpg": next(files) for i in range(count)}, batch_size=16
            )
            pipeline.pack(f"{folder}/loose", f"{folder}/shards", shard_mb=32)
            fs.rm(f"{folder}/shards/_rayrcnn", recursive=True)  # the peer would read it as shards
        if delay_ms:
            os.environ["AWS_ENDPOINT_URL"] = proxy.endpoint

        def rates(kind: str, name: str, module: str, *options: str) -> np.ndarray:
            sources = [f"s3://scale/{size}/{kind}" for size in counts]
            few, whole = (run([module, s, f"{s}-{name}", *options]).seconds for s in sources)
            return np.array([images / whole, (images - counts["few"]) / (whole - few)])

        print(f"| {images} photos, {delay_ms} ms added | Ray Data | Ours, fp32 | Ours, fp16 |")
        print("|---|---|---|---|")
        for kind in ("loose", "shards"):
            columns = [rates(kind, "peer", "benchmarks.peers.transform_only")]
            for precision in ("fp32", "fp16"):
                options = "--min-size=800", "--max-size=1333", f"--precision={precision}"
                columns.append(rates(kind, precision, "benchmarks.trivial", *options))
                output = f"s3://scale/all/{kind}-{precision}"
                assert query(output, "select count(width) from images", fs) == [(images,)]
            for state, peer, *ours in zip(("whole process", "steady"), *columns, strict=True):
                cells = " | ".join(f"{rate:.0f} ({rate / peer:.1f}x)" for rate in ours)
                print(f"| {kind}, {state} | {peer:.0f} | {cells} |", flush=True)


def memory() -> None:
    """The peak of the whole process tree, on small loose files."""
    print("| Images | Seconds | Peak memory, GB |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "in")).mkdir()
        files = [photo(number) for number in range(100)]
        for old, images in ((0, 10_000), (10_000, 100_000)):
            for number in range(old, images):
                (source / f"{number}.png").write_bytes(files[number % 100])
            seconds, peak = run(["benchmarks.trivial", source, f"{folder}/{images}"])
            print(f"| {images:,} | {seconds:.0f} | {peak / 1e9:.2f} |")


def synthetic_file(number: int) -> storage.Entry:
    address = f"s3://photos/2026/{number // 10_000:04}/IMG_{number:09}.jpg"
    return storage.Entry(
        address, 100_000, f"{number * 0x9E3779B97F4A7C15F39CC0605CEDC835 % 2**128:032x}"
    )


def write_finished(folder: str, keys: int) -> None:
    for start in range(0, keys, PART_IMAGES):
        numbers = (n for n in range(start, min(start + PART_IMAGES, keys)) if n % 100 != 99)
        addresses, _, versions = zip(*map(synthetic_file, numbers), strict=True)
        constants = {"status": "ok", "num_detections": 0}
        rows = {"image": addresses, "version": versions}
        rows |= {name: pa.repeat(value, len(addresses)) for name, value in constants.items()}
        write_part(folder, pa.table(rows), DETECTIONS.empty_table(), MODEL)


def planning(keys: int = 10_000_000) -> None:
    """From opening the tables to the last task. Making up the listing is not counted."""
    listing_seconds, listed = 0.0, 0

    def listing(_: str) -> Iterator[storage.Entry]:
        nonlocal listing_seconds, listed
        for start in range(0, keys, 1000):
            began = time.perf_counter()
            page = list(map(synthetic_file, range(start, min(start + 1000, keys))))
            listing_seconds += time.perf_counter() - began
            listed += len(page)
            yield from page

    with tempfile.TemporaryDirectory() as folder:
        with ProcessPoolExecutor(1) as other:  # its memory is not the planner's
            other.submit(write_finished, folder, keys).result()
        with (
            patch("pipeline.sources.catalog.list_files", listing),
            patch("pipeline.sources.catalog._check_readable"),  # the keys are made up
            Lease(folder) as lease,
        ):
            began = time.perf_counter()
            ledger = Ledger(Output(folder), lease, MODEL)
            tasks = Plan(Catalog("s3://photos"), ledger.index).tasks(lambda: 64)
            left = len(next(tasks))
            first = f"after {time.perf_counter() - began:.1f} s and {listed:,} keys"
            left += sum(map(len, tasks))
            seconds = time.perf_counter() - began - listing_seconds
    assert left == keys // 100
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"{keys:,} keys, {left:,} new: {seconds:.1f} s, {peak / 1e9:.2f} GB; first task {first}")


def commit(images: int = 300_000, boxes: int = 20) -> None:
    """From the blocks that the detectors return to committed files."""
    chance, size = np.random.default_rng(0), 64

    def block(start: int) -> pa.Table:
        addresses, _, versions = zip(*map(synthetic_file, range(start, start + size)), strict=True)
        classes = chance.integers(1, 91, size * boxes, np.int32)
        fields = [*chance.random((5, size * boxes), np.float32), classes, classes.astype(str)]
        found = pa.StructArray.from_arrays(fields, fields=list(DETECTIONS)[1:])
        common = {"status": "ok", "width": 640, "height": 480, "num_detections": boxes}
        rows = [
            {"image": a, "version": v, **common} for a, v in zip(addresses, versions, strict=True)
        ]
        lists = pa.ListArray.from_arrays(np.arange(size + 1) * boxes, found)
        table = pa.Table.from_pylist(rows, IMAGES).append_column("detections", lists)
        return Task(Note(start), table).to_block()

    blocks = list(map(block, range(0, images, size)))
    with bucket(), Lease(output := "s3://scale/out") as lease:
        record = Record(output)
        collector = Collector(Ledger(Output(output), lease, MODEL), None, record)  # type: ignore[arg-type]
        began = time.perf_counter()
        for finished in blocks:
            collector.add(Task.from_block(finished))
        collector.commit()
        rate = record.summary.processed / (time.perf_counter() - began)
    print(f"{record.summary.processed:,} images with {boxes} boxes each: {rate:,.0f} images/s")


if __name__ == "__main__":
    shell.run(throughput, memory, planning, commit)
