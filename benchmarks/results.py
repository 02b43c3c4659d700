"""Time and peak memory of reading labels, evaluate, report, export and pack, beside their peers.

    python -m benchmarks.results [--scale 0.1] [--only WORD] [--folder KEEP_DATA_HERE]

Each contender is a new process, so imports count. Its best of `--repeats` runs is shown, so that
none pays for a cold file cache. Sizes in the titles are those at scale 1.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import typer

ROOT = Path(__file__).parents[1]
LABELS = "from pipeline.datasets import open_dataset; s = open_dataset({!r}); s.{}(s.splits[0])"
DUCKDB = "import duckdb; duckdb.sql({!r})"
BOXES = "'nightly/detections/*.parquet'"


def rayrcnn(arguments: str) -> str:
    return f"import sys, jobs.cli; sys.argv[1:] = {arguments.split()}; jobs.cli.main()"


def evaluations(name: str, *libraries: str) -> dict[str, str]:
    imports = {
        "hotcoco": "from hotcoco import COCO, COCOeval",
        "pycocotools": "from pycocotools.coco import COCO; from pycocotools.cocoeval import *",
    }
    steps = (
        f"t = COCO('{name}.json'); e = COCOeval(t, t.loadRes('{name}-results.json'), 'bbox'); "
        "e.evaluate(); e.accumulate(); e.summarize()"
    )
    ours = {"rayrcnn (also pairs paths, finds thresholds)": rayrcnn(f"evaluate {name} {name}.json")}
    return ours | {library: f"{imports[library]}; {steps}" for library in libraries}


CASES = {
    "decode a 24-megapixel JPEG 20 times": {
        "rayrcnn": "import model; data = open('large.jpg', 'rb').read()\n"
        "for _ in range(20): model.decode_image(data)",
        "Pillow": "import numpy, PIL.Image\n"
        "for _ in range(20): numpy.asarray(PIL.Image.open('large.jpg'))",
    },
    "read COCO labels, 120,000 images, 860,000 boxes": {
        "rayrcnn": LABELS.format("train.json", "labels"),
        "rayrcnn, checked against each image": LABELS.format("train.json", "read"),
        "hotcoco": "import hotcoco; hotcoco.COCO('train.json')",
        "pycocotools": "from pycocotools.coco import COCO; COCO('train.json')",
    },
    "read the same as VOC": {
        "rayrcnn": LABELS.format("voc", "labels"),
        "hotcoco": "import hotcoco; hotcoco.COCO.from_voc('voc')",
        "torchvision": "import glob, xml.etree.ElementTree as E, torchvision.datasets as D\n"
        "[D.VOCDetection.parse_voc_xml(E.parse(f).getroot()) for f in glob.glob('voc/*/*.xml')]",
    },
    "read the same as YOLO, with each image's size": {
        "rayrcnn": LABELS.format("data.yaml", "read"),
        "a loop over Pillow and NumPy": "import glob, numpy as np, PIL.Image\n"
        "[(PIL.Image.open(f).size, np.array(open(f'labels/{f[7:-4]}.txt').read().split(), float))"
        " for f in glob.glob('images/*.jpg')]",
    },
    "evaluate 5,000 images, 500,000 boxes": evaluations("val", "hotcoco", "pycocotools"),
    "evaluate 50,000 images, 5 million boxes": evaluations("large-val", "hotcoco"),
    "report": {
        "rayrcnn, 100 rows": rayrcnn("report small out/a.html"),
        "rayrcnn, 10 million rows": rayrcnn("report nightly out/a.html"),
        "DuckDB, 10 million rows, the plots' counts only": DUCKDB.format(
            "select histogram(label), histogram(floor(score * 20)), "
            f"histogram(floor(log2((x2 - x1) * (y2 - y1)))) from {BOXES}"
        )
        + ".fetchall()",
    },
    "export 10 million rows as CSV": {
        "rayrcnn": rayrcnn("export nightly out/a.csv"),
        "DuckDB": DUCKDB.format(f"copy (from {BOXES}) to 'out/a.csv'"),
    },
    "export 10 million rows as COCO results": {
        "rayrcnn": rayrcnn("export nightly out/a.json"),
        "DuckDB": DUCKDB.format(
            "copy (select parse_filename(image, true)::int image_id, label_id category_id, "
            f"[x1, y1, x2 - x1, y2 - y1] bbox, score from {BOXES}) to 'out/a.json' (array true)"
        ),
    },
    "export 50,000 images, 5 million boxes as YOLO labels": {
        "rayrcnn": rayrcnn("export large-val out/yolo --format yolo --no-images"),
        "hotcoco": "import hotcoco\n"
        "hotcoco.COCO('large-val.json').load_res('large-val-results.json').to_yolo('out/yolo')",
    },
    "pack 120,000 images, 15 GB": {
        "rayrcnn": rayrcnn("pack images out/shards"),
        "tarfile": "import tarfile\n"  # the images are hard links, which it would not copy
        "with tarfile.open('out/a.tar', 'w', dereference=True) as tar: tar.add('images')",
    },
}


def measure(code: str, folder: Path) -> tuple[float, float]:
    """Seconds and peak megabytes of one new Python process."""
    (folder / "out").mkdir(exist_ok=True)
    environment, start = os.environ | {"PYTHONPATH": str(ROOT)}, time.perf_counter()
    command = [sys.executable, "-c", code]
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL) as child:
        _, status, usage = os.wait4(child.pid, 0)
    seconds = time.perf_counter() - start
    shutil.rmtree(folder / "out")
    if status:
        raise RuntimeError(f"failed: {code}")
    return seconds, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main(scale: float = 1.0, only: str = "", repeats: int = 2, folder: Path | None = None) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = (folder or Path(scratch)).resolve()
        if not (folder / "nightly").exists():
            folder.mkdir(parents=True, exist_ok=True)
            # In a process of its own, because a child's peak memory starts from its parent's.
            command = [sys.executable, "-m", "benchmarks.results_data", str(folder), str(scale)]
            subprocess.run(command, cwd=ROOT, check=True)
        for title in (title for title in CASES if only in title):
            print(title)
            for name, code in CASES[title].items():
                seconds, megabytes = min(measure(code, folder) for _ in range(repeats))
                print(f"  {name:<50} {seconds:7.1f} s {megabytes:7,.0f} MB", flush=True)


if __name__ == "__main__":
    typer.run(main)
