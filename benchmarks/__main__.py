"""Every CPU speed table of docs/performance.md, in about an hour on two cores.

python -m benchmarks PHOTOS WEIGHTS.pth
"""

import subprocess
import sys
from pathlib import Path

import typer


def main(photos: Path, weights: Path) -> None:
    for name, *arguments in (
        ["end_to_end", photos, weights],
        ["detector", photos],
        ["gpu", "operators", "--device", "cpu", "--images", "1"],
        ["scale", "throughput", photos],
        ["scale", "throughput", photos, "--delay-ms", "30"],
        ["scale", "memory"],
        ["scale", "planning"],
        ["scale", "commit"],
        ["train_step"],
        ["results"],
    ):
        command = ["-m", f"benchmarks.{name}", *map(str, arguments)]
        print("\n$ python", *command, flush=True)
        subprocess.run([sys.executable, *command], check=True)


if __name__ == "__main__":
    typer.run(main)
