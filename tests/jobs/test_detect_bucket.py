"""The main job as users start it, with a real model."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import duckdb
import numpy as np
import pytest

import model
from pipeline.loopback import LoopbackCluster
from pipeline.scenes import write_scenes
from tests.support.buckets import query, tar_of
from tests.support.oracle import small_twins
from tests.support.results import write_files

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    path = tmp_path_factory.mktemp("run") / "best.safetensors"
    path.write_bytes(small_twins("fasterrcnn_resnet18_fpn")[1].to_bytes())
    return path


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    write_scenes(str(folder), splits={"val": 10})
    return {path.name: path.read_bytes() for path in sorted(folder.rglob("*.jpg"))}


def rayrcnn(*arguments, **environment):
    command = [BIN / "rayrcnn", *arguments]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def assert_boxes_are_the_detectors(output, weights, files):
    detector = model.Detector(weights, precision="fp32")
    for address, data in files.items():
        sql = f"select x1, y1, x2, y2 from detections where image = '{address}' order by score desc"
        np.testing.assert_allclose(query(output, sql)[:5], detector(data).boxes[:5], atol=0.05)


def test_a_folder_then_a_rerun_then_the_manuals_queries(
    no_ray, weights, scenes, tmp_path, monkeypatch
):
    source, out = write_files(tmp_path / "in", scenes | {"bad.jpg": "x"}), tmp_path / "results"
    arguments = "detect", source, out, "--weights", weights.parent, "--precision", "fp32", "--json"
    first = rayrcnn(*arguments)
    assert first.returncode == 0, first.stderr
    assert not re.sub(
        r"(?m)^(Waiting for the first results|\d+ (of \d+ )?images, .*)\n", "", first.stderr
    )
    summary = json.loads(first.stdout)
    assert (summary["processed"], summary["skipped"], summary["failed"]) == (10, 0, 1)
    assert_boxes_are_the_detectors(out, weights, {f"{source}/{n}": d for n, d in scenes.items()})

    again = rayrcnn(*arguments, PYTHONPROFILEIMPORTTIME="1")
    assert json.loads(again.stdout)["skipped"] == 11
    assert not re.search(r"\| +(torch|ray)$", again.stderr, re.MULTILINE)

    monkeypatch.chdir(tmp_path)
    manual = (ROOT / "docs/tables.md").read_text()
    queries, scripts = (
        re.findall(rf"```{kind}\n(.*?)```", manual, re.S) for kind in ("sql", "python")
    )
    assert len(queries) >= 3 and all(duckdb.sql(sql).fetchall() for sql in queries)
    exec("\n".join(scripts), names := {})
    assert names["per_image"].to_numpy().sum() == summary["detections"]


def test_exit_codes(no_ray, weights, tmp_path):
    source = write_files(tmp_path / "in", {"bad.jpg": "x"})
    wrong = rayrcnn("detect", source, tmp_path / "out", RAYRCNN_WEIGHTS="nothing.pth")
    assert wrong.returncode == 2 and re.fullmatch(r"rayrcnn: no weights at .*\n", wrong.stderr)
    assert not (tmp_path / "out").exists()

    failed = rayrcnn("detect", source, tmp_path / "out", "--weights", weights, "--json")
    assert failed.returncode == 1 and re.fullmatch(
        r"rayrcnn: 1 of 1 images failed.*\n", failed.stderr
    )
    assert json.loads(failed.stdout)["failed"] == 1


def test_ray_job_submit_on_a_bucket(no_ray, weights, scenes, s3):
    source = write_files(f"{s3.url}/photos", scenes | {"shard.tar": tar_of(scenes)})
    variables = {"RAYRCNN_INPUT": source, "RAYRCNN_OUTPUT": f"{s3.url}/run"}
    submit = [BIN / "ray", "job", "submit", "--working-dir", "."]
    submit += ["--runtime-env-json", json.dumps({"env_vars": variables})]
    submit += ["--", "jobs/detect_bucket.py", "--weights", weights.name]
    submit += ["--labels", "a,b,c", "--precision", "fp32"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(BIN), prepend=os.pathsep)
        patch.chdir(weights.parent)  # they are beside the head node, and are not uploaded
        with LoopbackCluster(jobs=True, num_cpus=1) as cluster:
            environment = os.environ | cluster.environment
            job = subprocess.run(submit, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert job.returncode == 0 and "20 processed" in job.stdout, job.stdout + job.stderr
    files = {
        f"{source}/{shard}{n}": data for n, data in scenes.items() for shard in ("", "shard.tar#")
    }
    assert_boxes_are_the_detectors(f"{s3.url}/run", weights, dict(list(files.items())[:4]))
    assert set(query(f"{s3.url}/run", "select label from detections")) <= {("a",), ("b",), ("c",)}
