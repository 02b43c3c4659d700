"""Exactly once, wherever a run is cut and whoever else is running."""

import json
import random
import shutil
from itertools import count
from pathlib import Path

import pyarrow as pa
import pytest

from pipeline import RunError, storage
from pipeline.detection import collecting
from pipeline.tables import IMAGES, Output, index, lease, ledger
from pipeline.tables.lease import Lease
from tests.support.buckets import contents, duplicates, photo, photos, tar_of
from tests.support.results import write_files


class Killed(BaseException):
    pass


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(collecting, "COMMIT_EVERY", 0)
    monkeypatch.setattr(ledger, "MERGE_AT", 5)


def die_after(patch, steps):
    """Let `steps` changes to the tables through, and none after them."""
    taken = count()
    for name, change in (("write", storage.write), ("delete", storage.delete)):

        def cut(address, *args, change=change, **options):
            if "/part-" in address and next(taken) >= steps:
                raise Killed
            return change(address, *args, **options)

        patch.setattr(storage, name, cut)


def test_a_kill_at_any_step_is_mended_by_a_rerun(detect, tmp_path, monkeypatch, small_parts):
    source = write_files(tmp_path / "in", photos(range(1, 4)) | {"s.tar": tar_of(photos(range(4)))})
    detect(source, before := tmp_path / "before")
    write_files(source, {"1.png": photo(7), "s.tar": tar_of(photos(range(2, 7)))})
    storage.delete(f"{source}/2.png")  # only the tables still know of it
    detect(source, calm := shutil.copytree(before, tmp_path / "calm"))
    assert len(Output(calm).parts) == 1

    expected = contents(calm)
    for steps in count():
        out = shutil.copytree(before, tmp_path / str(steps))
        with monkeypatch.context() as patch:
            die_after(patch, steps)
            try:
                detect(source, out)
                break
            except Killed:
                assert not duplicates(out), steps
        detect(source, out)
        assert contents(out) == expected, steps
        assert not storage.names(f"{out}/_rayrcnn/staging")
    assert steps > 40  # commits, replacements and a merge


def test_merged_parts_stay_bounded(detect, tmp_path, monkeypatch, small_parts):
    monkeypatch.setattr(ledger, "PART_IMAGES", 20)
    detect(write_files(tmp_path / "in", photos(range(60))), out := tmp_path / "out")
    sizes = [len(rows) for rows in Output(out).scan("images")]
    assert sum(sizes) == 60 and len(sizes) == 4 and max(sizes) <= 20


def test_cleaning_up_spares_what_is_not_ours(detect, tmp_path):
    ours = "part-20260101T000000-0123456789ab.parquet"
    theirs = ["detections/part-0.parquet", "images/cat.jpg", "images/.x.tmp", "notes.txt"]
    leftovers = [f"detections/{ours}", f"images/.{ours}.01234567.tmp"]
    out = Path(write_files(tmp_path / "out", dict.fromkeys(theirs + leftovers, "x")))
    detect(write_files(tmp_path / "in", photos([1])), out)
    assert [name for name in theirs + leftovers if (out / name).exists()] == theirs


def test_a_damaged_part_is_named_and_redone_once_deleted(detect, tmp_path):
    detect(source := write_files(tmp_path / "in", photos([1])), out := tmp_path / "out")
    expected, (part,) = contents(out), (out / "images").iterdir()
    part.write_bytes(b"damage")
    with pytest.raises(RunError, match=f"{part.name} is damaged"):
        detect(source, out)
    part.unlink()
    assert detect(source, out).processed == 1 and contents(out) == expected


@pytest.fixture
def quick_lease(monkeypatch):
    monkeypatch.setattr(lease, "HEARTBEAT", 0.05)
    return lambda seconds: monkeypatch.setattr(lease, "EXPIRY", seconds)


def test_a_second_run_is_turned_away(root, quick_lease):
    with Lease(root), pytest.raises(RunError, match="another run is writing"), Lease(root):
        pass
    with Lease(root) as next_run:
        assert next_run.held()


def test_a_silent_holder_elsewhere_is_succeeded(root, quick_lease):
    quick_lease(0.2)
    note = {"token": "1" * 32, "released": False, "host": "other", "pid": 1}
    storage.write(f"{root}/_rayrcnn/lease/7", json.dumps(note).encode())
    with Lease(root):
        assert storage.names(f"{root}/_rayrcnn/lease") == ["8"]


@pytest.mark.parametrize("table", ["detections", "images"])
def test_a_frozen_run_withdraws_what_it_wrote_too_late(
    detect, tmp_path, monkeypatch, quick_lease, table
):
    quick_lease(0)
    source, out = write_files(tmp_path / "in", photos([1, 2])), tmp_path / "out"
    write = storage.write

    def freeze_while_another_runs(address, data, **options):
        if f"/{table}/part-" in address:
            monkeypatch.setattr(storage, "write", write)
            detect(source, out)
        write(address, data, **options)

    monkeypatch.setattr(storage, "write", freeze_while_another_runs)
    with pytest.raises(RunError, match="another run took over"):
        detect(source, out)
    assert [len(rows) for rows in contents(out)] == [2, 3]


def test_the_index_agrees_with_a_dict_even_when_hashes_collide(monkeypatch):
    chance = random.Random(0)
    files = [storage.Entry(f"f{i}", 1, f"v{i}.{chance.randrange(2)}") for i in range(300)]
    known = {f"f{i}": f"v{i}.0" for i in chance.sample(range(300), 200)}
    rows = pa.Table.from_pylist([{"image": k, "version": v} for k, v in known.items()], IMAGES)
    monkeypatch.setattr(
        index, "hash", lambda t: hash(t) % 50 if t[0] == "f" else hash(t), raising=False
    )
    done = index.Index([rows[:120], rows[120:]])
    left = [file for file in files if known.get(file.address) != file.version]
    assert done.split(files) == (left, 300 - len(left))
    assert all(int(i >= 120) in done.homes([name]) for i, name in enumerate(known))
