"""The command for a GPU machine, on the CPU at a tiny size, so that it cannot rot."""

import re
import subprocess
import sys
from dataclasses import replace

from pipeline.scenes import write_scenes
from tests.support.oracle import small_twins

WITHOUT_RAY = """
import runpy, sys
sys.modules["ray"] = sys.modules["s3fs"] = None
runpy.run_module("benchmarks.gpu", run_name="__main__")
"""


def test_every_section_runs_without_ray(tmp_path, pytestconfig):
    _, checkpoint = small_twins("fasterrcnn_mobilenet_v3_large_320_fpn", min_size=64, max_size=96)
    checkpoint = replace(checkpoint, labels=("balloon", "house", "tree"))
    (tmp_path / "model.safetensors").write_bytes(checkpoint.to_bytes())
    write_scenes(str(tmp_path / "scenes"), {"val": 2})
    options = ["--device=cpu", "--images=1", "--seconds=0", "--no-compile"]
    options += ["--weights", tmp_path / "model.safetensors", "--dataset", tmp_path / "scenes"]
    options += ["--photos", tmp_path / "scenes/images/val"]
    command = [sys.executable, "-c", WITHOUT_RAY, *options]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr
    for figure in ("twin", "RPN NMS", "backward", "host memory", "Arrow", "best", "AP", "rayrcnn"):
        assert re.search(rf"{figure}.* \d+\.\d\d ", done.stdout), done.stdout
