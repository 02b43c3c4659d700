"""Test the GPU path and measure it beside torchvision, without Ray.

    python -m benchmarks.gpu
    python -m benchmarks.gpu operators --device cpu --images 1

By default it reads the reference checkpoint, COCO photos and BCCD from ../shared.
"""

import gc
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import Annotated

import torch
import typer

from benchmarks.gpu import correctness, operators, throughput
from benchmarks.gpu.bench import Bench
from model import IMAGE_SUFFIXES, Checkpoint, load_checkpoint

SHARED = correctness.ROOT.parent / "shared"
SECTIONS = {
    section.__name__: section
    for section in (
        correctness.tests,
        correctness.agreement,
        operators.operators,
        throughput.detector,
        correctness.accuracy,
        throughput.training,
        correctness.sanitizer,
    )
}


def main(
    sections: Annotated[list[str] | None, typer.Argument(help=", ".join(SECTIONS))] = None,
    device: str = "cuda",
    shared: Path = SHARED,
    weights: Annotated[Path | None, typer.Option(help="A checkpoint with class names.")] = None,
    photos: Path | None = None,
    dataset: Annotated[Path | None, typer.Option(help="Labelled images, for AP.")] = None,
    images: Annotated[int, typer.Option(help="In a batch, for the operators and peers.")] = 16,
    seconds: Annotated[float, typer.Option(help="Spent on each figure.")] = 1.0,
    compile: Annotated[bool, typer.Option(help="Compile torchvision's backbone too.")] = True,
) -> None:
    if unknown := set(sections or ()) - set(SECTIONS):
        raise typer.BadParameter(f"no section {min(unknown)}; choose from {', '.join(SECTIONS)}")
    if device != "cpu" and not (device == "cuda" and torch.cuda.is_available()):
        raise typer.BadParameter("torch sees no such GPU; --device cpu runs the same on the CPU")
    files = sorted((photos or shared / "data/coco/val2017").iterdir())
    bench = Bench(
        checkpoint=load_checkpoint(weights) if weights else _reference(shared),
        device=device,
        photos=[path for path in files if path.suffix.lower() in IMAGE_SUFFIXES],
        dataset=dataset or shared / "data/bccd",
        images=images,
        seconds=seconds,
        compile=compile,
    )
    hardware = (
        torch.cuda.get_device_name() if bench.on_gpu else f"{torch.get_num_threads()} threads"
    )
    canvas = "×".join(map(str, bench.transform.canvas(*bench.sample(1)[0].shape[:2])))
    print(f"{bench.checkpoint.preset.name} at {canvas} on {hardware}, torch {torch.__version__}")

    failed, start = [], time.perf_counter()
    for name in sections or SECTIONS:
        print(f"{name} (at {time.perf_counter() - start:.0f} s)", flush=True)
        try:
            SECTIONS[name](bench)
        except Exception:  # time on a GPU is scarce, so the other sections still run
            traceback.print_exc()
            failed.append(name)
        gc.collect()
        torch.cuda.empty_cache()
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


def _reference(shared: Path) -> Checkpoint:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "reference.pth")
        subprocess.run([sys.executable, shared / "weights/expand.py", path], check=True)
        return load_checkpoint(path, labels=["RBC", "WBC", "Platelets"])


if __name__ == "__main__":
    typer.run(main)
