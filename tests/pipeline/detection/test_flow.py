"""The job on a private Ray."""

import shutil
import time

import pytest
import ray
import ray.data

from benchmarks.trivial import TrivialDetector
from pipeline import DetectStage, PreprocessStage, RunError
from pipeline.detection import collecting, workers
from pipeline.tables import ledger
from tests.support.buckets import contents, parquet_of, photo, photos, query, tar_of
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


def test_the_stages_fit_a_users_own_pipeline(ray_cluster, tmp_path):
    source = write_files(tmp_path, photos(range(4)))
    one = {
        "compute": ray.data.ActorPoolStrategy(size=1),
        "num_cpus": 0.5,
        "batch_format": "pyarrow",
    }
    rows = (
        ray.data.from_items([{"path": f"{source}/{n}.png", "n": n} for n in range(5)])
        .map_batches(PreprocessStage, fn_constructor_args=(32, 64), batch_size=2, **one)
        .map_batches(
            DetectStage, fn_constructor_args=(TrivialDetector(32, 64),), batch_size=3, **one
        )
        .take_all()
    )
    found = {row["n"]: (row["status"], len(row["detections"])) for row in rows}
    assert found == {n: ("ok", n) for n in range(4)} | {4: ("failed", 0)}
