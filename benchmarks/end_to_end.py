"""Whole processes, start-up included: `rayrcnn detect` beside the usual recipe and OpenVINO.

    python -m benchmarks.end_to_end PHOTOS WEIGHTS.pth [--only rayrcnn --only recipe]

Each contender runs on one photo, on a fifth of them, and on all. The steady rate comes from the
difference between the last two.
Memory is the peak proportional set size of the whole process tree, Ray's object store included.
"""

import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import typer

from benchmarks.peers.openvino_loop import export

Command = Callable[[Path, Path], list[object]]  # of the photos and the output


class Run(NamedTuple):
    seconds: float
    peak_bytes: int


def run(command: list[object]) -> Run:
    peak, began = 0, time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen([sys.executable, "-m", *map(str, command)], stdout=log, stderr=log)
        while process.poll() is None:
            with suppress(psutil.Error):
                tree = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_full_info().pss for member in tree))
            with suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
                process.wait(timeout=3)
        seconds = time.perf_counter() - began
        if process.returncode:
            log.seek(0)
            raise RuntimeError(f"{command} failed:\n{log.read()}")
    return Run(seconds, peak)


def contenders(
    photos: list[Path], weights: Path, preset: str, networks: Path
) -> dict[str, Command]:
    def ours(precision: str) -> Command:
        options = ["--weights", weights, "--preset", preset, "--precision", precision]
        return lambda folder, output: ["jobs.detect_bucket", folder, output, *options]

    def openvino(variant: str) -> Command:
        def command(folder: Path, _: Path) -> list[object]:
            network = export(weights, preset, photos, networks)[variant]  # before the clock starts
            return ["benchmarks.peers.openvino_loop", folder, network]

        return command

    return {
        "rayrcnn": ours("auto"),
        "rayrcnn-int8": ours("int8"),
        "recipe": lambda *paths: ["benchmarks.peers.recipe", *paths, weights, preset],
        "openvino": openvino("default"),
        "openvino-int8": openvino("int8"),
    }


def main(
    photos: Path,
    weights: Path,
    preset: str = "fasterrcnn_resnet50_fpn",
    only: list[str] | None = None,
    networks: Path | None = None,
) -> None:
    """`networks` is a folder that keeps OpenVINO's exports of these weights between runs."""
    files = sorted(photos.iterdir())
    print(f"| {len(files)} photos | One photo, s | All, s | Steady, s/photo | Peak memory, GB |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        counts = 1, len(files) // 5, len(files)
        for count in counts:
            (scratch / str(count)).mkdir()
            for file in files[:: len(files) // count][:count]:
                shutil.copy(file, scratch / str(count))
        for name, command in contenders(files, weights, preset, networks or scratch).items():
            if only and name not in only:
                continue
            one, some, whole = (
                run(command(scratch / str(count), scratch / f"{name}-{count}")) for count in counts
            )
            steady = (whole.seconds - some.seconds) / (counts[2] - counts[1])
            figures = f"{one.seconds:.1f} | {whole.seconds:.1f} | {steady:.3f}"
            print(f"| {name} | {figures} | {whole.peak_bytes / 1e9:.1f} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
