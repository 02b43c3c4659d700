"""The job on a private Ray."""

import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import ray

from benchmarks.trivial import TrivialRecipe
from pipeline import RunError
from pipeline.cluster import connect
from pipeline.detection import collecting, inline, job, workers
from pipeline.tables import Output, ledger
from tests.support.buckets import contents, parquet_of, photo, photos, query, tar_of
from tests.support.nodes import several_nodes
from tests.support.oracle import small_twins
from tests.support.results import write_files


def test_ray_finishes_what_a_plain_loop_began(detect, detect_on_ray, s3, tmp_path, monkeypatch):
    files = {
        "s.tgz": tar_of(photos(range(150)), "w:gz"),
        "cut.tar": tar_of(photos(range(9)))[:4096],
    }
    files |= {"p.parquet": parquet_of(image=[*map(photo, range(30))]), "bad.jpg": "x"}
    source = write_files(f"{s3.url}/in", photos(range(20)) | files)
    monkeypatch.setattr(collecting, "COMMIT_EVERY", 0)
    monkeypatch.setattr(ledger, "MERGE_AT", 1000)
    detect(source, loop := tmp_path / "loop")
    out = shutil.copytree(loop, tmp_path / "ray")
    for position, part in enumerate(sorted((out / "images").iterdir())):
        if position % 4:
            part.unlink()
    ((kept,),) = query(out, "select count(*) from images")

    summary = detect_on_ray(source, out)
    assert (summary.processed + summary.failed, summary.skipped) == (206 - kept, kept)
    assert contents(out) == contents(loop)


def test_an_image_that_kills_its_worker_is_found(detect_on_ray, tmp_path):
    source = write_files(tmp_path / "in", photos(range(9)) | {"fatal.png": photo(0, width=13)})
    assert detect_on_ray(source, tmp_path / "out", fatal_width=13).processed == 9
    failed = query(
        tmp_path / "out", "select image, error, width from images where status = 'failed'"
    )
    assert failed == [(f"{source}/fatal.png", workers.KILLED_ITS_WORKER, None)]


def test_a_full_cluster_is_named_and_nothing_is_left_running(detect_on_ray, tmp_path):
    hog = ray.remote(num_cpus=2)(type("Hog", (), {})).remote()
    ray.get(hog.__ray_ready__.remote())
    with pytest.raises(RunError, match=r"no progress for 2 s.*no worker.*0 of 2 CPUs"):
        detect_on_ray(write_files(tmp_path / "in", photos([1])), tmp_path / "out", stall_timeout=2)
    ray.kill(hog)
    deadline = time.monotonic() + 60
    while ray.available_resources().get("CPU") != 2:
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_gpu_pools_grow_from_nothing(no_ray, tmp_path):
    """Ray takes a node's word for its GPU, and the trivial detector never touches it."""
    source, out = write_files(tmp_path / "in", photos(range(2000))), tmp_path / "out"
    recipe = TrivialRecipe(device="auto", precision="auto", delay=0.04)
    with several_nodes() as (cluster, _), connect(), ThreadPoolExecutor(1) as pool:
        run = pool.submit(job.run, recipe, source, out, job.Settings(max_gpus=2))
        while not run.done() and not list(out.glob("_rayrcnn/runs/*.json")):
            time.sleep(0.1)
        for _ in range(2):
            cluster.add_node(num_cpus=4, num_gpus=1, object_store_memory=300 << 20)
        while (
            not run.done()
            and ray.cluster_resources().get("GPU", 0) - ray.available_resources().get("GPU", 0) < 2
        ):
            time.sleep(0.1)
        assert not run.done(), run.result()
        assert run.result().processed == 2000
    assert Output(out).runs()[-1]["workers"]["device"] == "cuda"


def test_the_manuals_own_pipeline(ray_cluster, tmp_path, monkeypatch):
    write_files(tmp_path / "photos", photos(range(2)) | {"bad.png": "x"})
    write_files(
        tmp_path / "run", {"best.safetensors": small_twins("fasterrcnn_resnet18_fpn")[1].to_bytes()}
    )
    manual = (Path(__file__).parents[3] / "docs/detection.md").read_text()
    job, stages = re.findall(
        r"```python\n(.*?)```", re.sub(r'"(photos|run|results)"', rf'"{tmp_path}/\1"', manual), re.S
    )
    monkeypatch.setattr(inline, "suits", lambda _: True)  # as where no Ray is running
    exec(job + stages, names := {})
    assert (names["summary"].processed, names["summary"].failed) == (2, 1)
    found = {
        Path(row["path"]).name: (row["status"], len(row["detections"]) > 0) for row in names["rows"]
    }
    assert found == {"0.png": ("ok", True), "1.png": ("ok", True), "bad.png": ("failed", False)}
