"""What a run writes, and what the next one makes of it."""

import json
import os
import signal
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from pipeline import RunError, TooManyFailed, UsageError, retries, storage
from pipeline.detection import collecting
from pipeline.sources import catalog
from pipeline.tables import DETECTIONS, IMAGES, Output
from tests.support.buckets import contents, parquet_of, photo, photos, query, tar_of
from tests.support.proxy import BUSY, CUT_ANSWER, error_answer
from tests.support.results import write_files


def counts(summary):
    return summary.processed, summary.skipped, summary.failed


def found(output, source):
    """The number of boxes in each image, or why it failed."""
    joined = "images left join detections using (image)"
    rows = query(output, f"select image, error, count(label) from {joined} group by all")
    assert len(rows) == query(output, "select count(*) from images")[0][0]
    return {image.removeprefix(f"{source}/"): error or count for image, error, count in rows}


def test_a_mixed_bucket_with_odd_keys(detect, root):
    odd = [
        "a b.png",
        "#1.png",
        "100%20.png",
        "*.png",
        "[x].png",
        "é.png",
        "a+b::c.png",
        "q?x=1.png",
    ]
    shards = {"s.tar": tar_of(photos([2, 3])), "d/p.parquet": parquet_of(image=[photo(5)])}
    source = write_files(f"{root}/in", dict.fromkeys(odd, photo(1)) | shards | {"a.json": {}})
    summary = detect(source, out := f"{root}/in/out")
    expected = dict.fromkeys(odd, 1) | {"s.tar#2.png": 2, "s.tar#3.png": 3, "d/p.parquet#0": 1}
    assert found(out, source) == expected
    assert (summary.detections, summary.ignored[".json file"]) == (14, 1)
    sql = "select * exclude (image, score) from detections where image like '%#2.png' order by 5"
    assert query(out, sql) == [(0, 0, 22, 40, 7, "red"), (0, 0, 22, 40, 8, "green")]

    before = contents(out)
    write_files(out, {"drawn.png": photo(1)})
    assert counts(detect(source, out)) == (0, 11, 0)
    assert contents(out) == before


def test_bad_images_get_a_row_and_wait_for_retry_failed(detect, tmp_path):
    jpeg = photo(1, "JPEG", width=2000)
    bad = {"half.jpg": jpeg[: len(jpeg) // 2], "empty.jpg": b"", "page.jpg": "<html>"}
    cut = tar_of(photos(range(4)))[:3072]
    source = write_files(tmp_path / "in", photos(range(5)) | bad | {"cut.tar": cut})
    Path(source, "dangling.jpg").symlink_to("nothing")
    Path(os.fsdecode(os.fsencode(source) + b"/caf\xe9.png")).write_bytes(photo(1))
    out = tmp_path / "out"
    assert counts(detect(source, out)) == (8, 0, 6)
    rows = found(out, source)
    causes = {
        "half.jpg": "truncated",
        "empty.jpg": "empty",
        "page.jpg": "HTML",
        "cut.tar": "cut short",
    }
    causes |= {"dangling.jpg": "no such file", "caf\\xe9.png": "UTF-8"}
    assert all(cause in rows[name] for name, cause in causes.items()), rows

    assert counts(detect(source, out)) == (0, 14, 0)
    assert counts(detect(source, out, retry_failed=True, max_failed=1)) == (0, 10, 4)
    assert found(out, source) == rows


def test_retry_failed_replaces_the_failures(detect, s3, proxy):
    files = photos(range(3)) | {"s.tar": tar_of(photos([3]))}
    source, out = write_files(f"{s3.url}/in", files), f"{s3.url}/out"
    denied = error_answer(403, b"<Error><Code>AccessDenied</Code><Message>No</Message></Error>")
    proxy.judge = lambda request: denied if request.path.endswith(("/2.png", "/s.tar")) else None
    assert counts(detect(source, out)) == (2, 0, 2)
    proxy.judge = lambda _: None
    assert counts(detect(source, out, retry_failed=True)) == (2, 2, 0)
    assert found(out, source) == {"0.png": 0, "1.png": 1, "2.png": 2, "s.tar#3.png": 3}


def test_changed_objects_lose_their_rows_and_deleted_ones_keep_them(detect, root):
    files = photos([1, 2, 3]) | {"s.tar": tar_of(photos([1, 2]))}
    detect(source := write_files(f"{root}/in", files), out := f"{root}/out")
    write_files(
        source, {"1.png": photo(7), "4.png": photo(4), "s.tar": tar_of({"2.png": photo(5)})}
    )
    storage.delete(f"{source}/2.png")
    assert counts(detect(source, out)) == (3, 1, 0)
    assert found(out, source) == {"1.png": 3, "2.png": 2, "3.png": 3, "4.png": 0, "s.tar#2.png": 1}
    assert query(out, "select count(*) from detections") == [(9,)]


def test_a_manifest_names_what_to_do(detect, tmp_path):
    source = write_files(tmp_path, photos([1, 2, 3]) | {"m.txt": "1.png\n2.png\n1.png\nlate.png"})
    summary = detect(f"{source}/m.txt", out := tmp_path / "out", manifest=True)
    assert (counts(summary), summary.ignored) == ((2, 0, 1), {"listed twice": 1})
    write_files(source, {"late.png": photo(3)})
    storage.delete(f"{source}/1.png")
    assert counts(detect(f"{source}/m.txt", out, manifest=True)) == (1, 2, 0)
    assert found(out, source) == {"1.png": 1, "2.png": 2, "late.png": 3}


def test_a_file_that_is_away_when_read_is_done_once_it_is_back(detect, tmp_path, monkeypatch):
    source, out = write_files(tmp_path / "in", photos([1, 2], "a/{}.png")), tmp_path / "out"
    listing = list(storage.walk(source))
    monkeypatch.setattr(catalog, "list_files", lambda _: iter(listing))
    folder = Path(source, "a").rename(tmp_path / "away")  # as on a node that lacks the mount
    with pytest.raises(RunError, match="every node must see"):
        detect(source, out)
    folder = folder.rename(f"{source}/a")
    away = (folder / "1.png").rename(tmp_path / "1.png")
    assert counts(detect(source, out)) == (1, 0, 1)
    away.rename(folder / "1.png")
    assert counts(detect(source, out)) == (1, 1, 0)
    assert found(out, source) == {"a/1.png": 1, "a/2.png": 2}


def test_one_image_without_boxes_makes_both_tables(detect, tmp_path):
    detect(write_files(tmp_path / "in", photos([0])), out := tmp_path / "out")
    for table, schema, rows in (("images", IMAGES, 1), ("detections", DETECTIONS, 0)):
        (file,) = (out / table).iterdir()
        assert pq.read_schema(file).equals(schema) and pq.read_metadata(file).num_rows == rows
        assert {b"rayrcnn.format", b"rayrcnn.fingerprint"} <= pq.read_schema(file).metadata.keys()


def test_another_model_is_refused_by_name(detect, tmp_path):
    detect(source := write_files(tmp_path / "in", photos([1])), out := tmp_path / "out")
    files = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    with pytest.raises(UsageError, match=r"score_threshold is 0\.05 there and 0\.5 here"):
        detect(source, out, score_threshold=0.5)
    assert files == {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}


def test_the_budget_of_failures_keeps_the_rows(detect, tmp_path):
    source = write_files(tmp_path / "in", photos([1]) | {"a.jpg": "x", "b.jpg": "x"})
    with pytest.raises(TooManyFailed, match="2 of 3 images failed") as raised:
        detect(source, out := tmp_path / "out")
    assert counts(raised.value.summary) == (1, 0, 2) and len(found(out, source)) == 3


def test_passing_errors_never_become_failed_rows(detect, s3, proxy, monkeypatch):
    files = photos(range(4)) | {"s.tar": tar_of(photos([1])), "bare": photo(1)}
    source, out = (
        write_files(f"{s3.url}/in", files | {"p.parquet": parquet_of(image=[photo(1)])}),
        f"{s3.url}/out",
    )
    monkeypatch.setattr(retries, "PATIENCE", 0.2)
    for name in ("/3.png", "/s.tar", "/bare", "/p.parquet"):
        proxy.judge = lambda r, name=name: (
            BUSY if r.method == "GET" and r.path.endswith(name) else None
        )
        with pytest.raises(RunError, match="Reduce your request rate"):
            detect(source, f"{out}{name}")
        assert not [run for run in Output(f"{out}{name}").runs() if run["failed"]]

    monkeypatch.setattr(retries, "PATIENCE", 60)
    seen = set()
    proxy.judge = lambda r: (
        None if r[:2] in seen else seen.add(r[:2]) or [BUSY, CUT_ANSWER][len(seen) % 2]
    )
    assert counts(detect(source, out)) == (7, 0, 0)


def test_wrong_calls_change_nothing(detect, s3, proxy, tmp_path):
    source = write_files(tmp_path / "in", photos([1]))
    for input, output, cause in [
        (
            f"{s3.url}-missing/in",
            tmp_path / "out",
            "cannot list .*-missing/in: .*bucket does not exist",
        ),
        (source, f"{s3.url}-missing/out", "bucket does not exist"),
        (tmp_path / "nothing", tmp_path / "out", "no files at"),
        (source, f"{source}/1.png", "cannot write .*Not a directory"),
        (source, source, "among the images"),
        (source, "nonsense://x", "cannot use nonsense://"),
    ]:
        with pytest.raises(UsageError, match=cause):
            detect(input, output)
    write_files(s3.url, photos([1]))
    denied = error_answer(403, b"<Error><Code>AccessDenied</Code><Message>No</Message></Error>")
    proxy.judge = lambda request: denied if request.path.endswith(".png") else None
    with pytest.raises(UsageError, match=r"cannot read .*1\.png: No"):
        detect(s3.url, tmp_path / "out")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["1.png", "in"]


def test_a_folder_without_images_says_what_it_holds(detect, tmp_path):
    with pytest.raises(UsageError, match=r"no images in .*ignored: 1 × \.zip file"):
        detect(write_files(tmp_path / "in", {"photos.zip": "x"}), tmp_path / "out")


def test_work_is_committed_while_the_listing_goes_on(detect, tmp_path, monkeypatch):
    source, out = write_files(tmp_path / "in", photos(range(30))), tmp_path / "out"
    committed = collecting.threading.Event()
    commit, list_files = collecting.Ledger.commit, catalog.list_files

    def slow_listing(address):
        for position, file in enumerate(list_files(address)):
            assert position < 20 or committed.wait(60)
            yield file

    monkeypatch.setattr(catalog, "PAGE", 10)
    monkeypatch.setattr(catalog, "list_files", slow_listing)
    monkeypatch.setattr(collecting, "COMMIT_EVERY", 0)
    monkeypatch.setattr(collecting.Ledger, "commit", lambda *rows: commit(*rows) or committed.set())
    assert counts(detect(source, out)) == (30, 0, 0)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_commits_what_is_finished(detect, tmp_path, monkeypatch, number):
    source, out = (
        write_files(tmp_path / "in", {"s.tar": tar_of(photos(range(30)))}),
        tmp_path / "out",
    )
    add = collecting.Collector.add

    def add_then_signal(collector, task):
        add(collector, task)
        if task.note.chunk == 1:
            signal.raise_signal(number)

    with monkeypatch.context() as patch, pytest.raises(RunError, match="stopped by"):
        patch.setattr(collecting.Collector, "add", add_then_signal)
        detect(source, out, delay=0.05)
    saved = len(found(out, source))
    assert 6 <= saved < 30
    assert counts(detect(source, out)) == (30 - saved, saved, 0)
    first, second = Output(out).runs()
    assert (first["status"], first["processed"], second["status"]) == ("stopped", saved, "finished")
    assert {"planning", "reading", "detecting", "committing"} <= second["time"].keys()
    assert len(json.dumps(second)) < 2000
