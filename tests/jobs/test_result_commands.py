"""`evaluate`, `report` and `export`, run as the scripts that a user submits."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.pipeline.test_reporting import sample_run

ROOT = Path(__file__).parents[2]


def job(name, *arguments, **variables):
    command = [sys.executable, ROOT / f"jobs/{name}.py", *arguments]
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | variables
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    "name, target, expected",
    [
        ("evaluate", "set", {"ap50": pytest.approx(0.505, abs=1e-3), "images": 3}),
        ("report", "page.html", {"images": 5, "failed": 2, "pictures": 3}),
        ("export", "boxes.csv", {"format": "csv", "detections": 2}),
    ],
)
def test_the_summary_is_alone_on_stdout(tmp_path, name, target, expected):
    output, _ = sample_run(tmp_path)
    done = job(name, output, tmp_path / target, "--json", RAYRCNN_MIN_SCORE="0.5")
    assert (done.returncode, done.stderr) == (0, "")
    summary = json.loads(done.stdout)
    assert {key: summary[key] for key in expected} == expected


def test_a_wrong_call_is_one_line(tmp_path):
    done = job("evaluate", RAYRCNN_OUTPUT=str(tmp_path), RAYRCNN_DATASET=str(tmp_path))
    assert done.returncode == 2
    assert done.stderr == f"rayrcnn: {tmp_path} holds no results of `rayrcnn detect`\n"
