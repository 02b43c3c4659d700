"""`pipeline.train`: what it refuses, and whole runs on Ray."""

import json
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch

import pipeline
from model import load_checkpoint
from pipeline import UsageError, weights
from pipeline.datasets import open_dataset
from pipeline.demo import WEIGHTS
from pipeline.training import api
from pipeline.training.folder import LAST, RunFolder
from pipeline.training.placement import Placement, place
from pipeline.training.settings import default_learning_rate
from tests.support.nodes import several_nodes
from tests.support.training import begin, carry_on

QUICK = {"init": WEIGHTS, "epochs": 2, "batch_size": 3, "learning_rate": 1e-4, "precision": "fp32"}


@pytest.fixture
def in_process(monkeypatch, ray_cluster):
    """Train here instead of on workers."""
    monkeypatch.setattr(
        api, "launch", lambda job, _: carry_on(job.folder, job.settings, job.train, job.val)
    )


def one_worker(scenes, run, **changes):
    train, val = map(open_dataset(scenes).read, ("train", "val"))
    folder, settings = begin(run, train, **changes)
    carry_on(folder, settings, train, val)
    return folder


def assert_same_training(folder, expected):
    for ours, theirs in zip(folder.history().epochs, expected.history().epochs, strict=True):
        assert ours == pytest.approx(theirs, rel=0.02)
    start, ours, theirs = (
        torch.cat([tensor.flatten() for _, tensor in sorted(weights.load(file).weights.items())])
        for file in (WEIGHTS, folder / LAST, expected / LAST)
    )
    assert (ours - theirs).norm() < 0.02 * (theirs - start).norm()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 0}, "--epochs must be positive"),
        ({"learning_rate": float("nan")}, "--learning-rate must be positive"),
        ({"workers": 0}, "--workers must be positive"),
        ({"workers": 4}, "batch of 3 cannot feed 4 workers"),
        ({"precision": "int8"}, "--precision must be one of"),
        ({"preset": "yolo"}, "unknown preset"),
        ({"preset": "fasterrcnn_resnet18_fpn", "init": "coco"}, "no COCO weights"),
        ({"preset": "fasterrcnn_tiny", "init": "imagenet"}, "no ImageNet weights"),
        ({"init": "imagnet"}, "no weights at"),
        ({"min_size": 900}, "over --max-size"),
        ({"val_split": "test"}, "no split 'test'"),
    ],
)
def test_wrong_calls_are_refused(scenes, tmp_path, in_process, options, message):
    with pytest.raises(UsageError, match=message):
        pipeline.train(scenes, tmp_path, **QUICK | options)
    assert not (tmp_path / "settings.json").exists()


def test_finished_run_is_kept_and_changes_to_it_are_named(scenes, tmp_path, in_process):
    run, quick = tmp_path / "run", QUICK | {"epochs": 1}
    first = pipeline.train(scenes, run, **quick)
    written = Path(first.weights).stat().st_mtime_ns
    moved = shutil.copytree(scenes, tmp_path / "moved")
    assert pipeline.train(moved, run, **quick, min_size=192, workers=2).ap == first.ap > 0.5

    with pytest.raises(UsageError, match=r"--epochs was 1, now 2; --min-size was 192, now 160"):
        pipeline.train(scenes, run, **QUICK, min_size=160)
    labels = json.loads((moved / "annotations/train.json").read_text())
    labels["annotations"][0]["bbox"][0] += 1
    (moved / "annotations/train.json").write_text(json.dumps(labels))
    with pytest.raises(UsageError, match="the training split had 10 images"):
        pipeline.train(moved, run, **quick)
    assert Path(first.weights).stat().st_mtime_ns == written


def test_somebody_elses_checkpoint_is_not_overwritten(scenes, tmp_path):
    shutil.copy(WEIGHTS, tmp_path / weights.BEST)
    with pytest.raises(UsageError, match="choose another RUN"):
        pipeline.train(scenes, tmp_path, **QUICK)


@pytest.mark.parametrize(
    ("nodes", "workers", "expected"),
    [
        ([{"CPU": 2}], None, Placement(1, False, 2)),
        ([{"CPU": 2}], 2, Placement(2, False, 1)),
        ([{"CPU": 2}], 3, Placement(3, False, 0.5)),
        ([{}, {"CPU": 16}, {"CPU": 4}], None, Placement(2, False, 8)),
        ([{"CPU": 4}, {"CPU": 96, "GPU": 8}], None, Placement(8, True, 5)),
        ([{"CPU": 2, "GPU": 4}], 6, Placement(6, True, 0)),
    ],
)
def test_workers_fit_the_cluster(nodes, workers, expected):
    assert place(nodes, workers, "auto", can_grow=True) == expected


def test_gpus_that_will_never_come_are_not_waited_for():
    with pytest.raises(UsageError, match="this machine has 0"):
        place([{"CPU": 2}], None, "cuda", can_grow=False)


def test_learning_rate_follows_the_global_batch():
    assert default_learning_rate("coco", 32) == 2 * default_learning_rate("coco", 8)


def test_two_workers_on_two_nodes_take_the_steps_of_one(scenes, tmp_path, s3, no_ray, capfd):
    s3.fs.put(str(scenes), f"{s3.name}/scenes", recursive=True)
    with several_nodes(1, 1):
        summary = pipeline.train(f"{s3.url}/scenes", f"{s3.url}/run", **QUICK, workers=2)
    assert "CPU workers: 2 of 2" in capfd.readouterr().err
    assert summary.weights == f"{s3.url}/run/best.safetensors"
    assert_same_training(RunFolder(f"{s3.url}/run"), one_worker(scenes, tmp_path))


@pytest.mark.slow
def test_run_finishes_on_the_node_that_is_left(scenes, tmp_path, no_ray, capfd):
    folder, options = (
        RunFolder(str(tmp_path / "run")),
        QUICK | {"epochs": 20, "learning_rate": 1e-6},
    )
    with several_nodes(1, 1) as (cluster, nodes), ThreadPoolExecutor() as threads:
        training = threads.submit(pipeline.train, scenes, folder.address, **options, workers=2)
        while len(folder.history().epochs) < 10 and not training.done():
            time.sleep(0.02)
        cluster.kill_node(nodes[0])
        training.result(timeout=600)
    told = capfd.readouterr().err
    assert told.index("2 of 2") < told.index("resuming") < told.index("1 of 2")
    assert told.count("epoch 1/20") == 1
    assert_same_training(folder, one_worker(scenes, tmp_path / "1", epochs=20, learning_rate=1e-6))


@pytest.mark.slow
def test_killed_command_resumes_and_listens_only_on_loopback(scenes, tmp_path):
    folder = RunFolder(str(tmp_path))
    command = [Path(__file__).parents[2] / "jobs/train.py", scenes, tmp_path, "--init", WEIGHTS]
    command = [sys.executable, *command, "--workers", "2", "--device", "cpu", "--json"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as first:
        while len(folder.history().epochs) < 2 and first.poll() is None:
            time.sleep(0.02)
        ours = {process.pid for process in psutil.Process(first.pid).children(recursive=True)}
        hosts = {s.laddr.ip for s in psutil.net_connections() if s.pid in ours}
        first.kill()
    assert {host.removeprefix("::ffff:") for host in hosts} == {"127.0.0.1"}

    second = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "epoch 1/12" not in second.stderr and "epoch 12/12" in second.stderr
    assert json.loads(second.stdout)["ap50"] > 0.9
    assert load_checkpoint(folder / LAST).labels == ("balloon", "house", "sailboat", "tree")


@pytest.mark.slow
def test_image_that_goes_missing_ends_the_run_at_once(scenes, tmp_path, ray_cluster, monkeypatch):
    copy, launch = shutil.copytree(scenes, tmp_path / "scenes"), api.launch
    gone = copy / "images/train/train-0003.jpg"
    monkeypatch.setattr(api, "launch", lambda *args: (gone.unlink(), launch(*args)))
    with pytest.raises(UsageError, match=f"cannot read {gone}"):
        pipeline.train(copy, tmp_path / "run", **QUICK)
