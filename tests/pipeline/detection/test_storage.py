import os
from itertools import cycle

import pytest

from pipeline import RunError, UsageError, retries, storage
from tests.support.proxy import BUSY, CUT_ANSWER, CUT_REQUEST, error_answer


def test_names_are_never_patterns(root):
    for name in ("a*", "ab", "[a]b"):
        storage.write(f"{root}/{name}", name.encode())
    storage.delete(f"{root}/a*")
    assert storage.names(root) == ["[a]b", "ab"]
    assert storage.read(f"{root}/[a]b", 1, 3) == b"a]"
    assert storage.stat(f"{root}/a*") is None


def test_exclusive_write_has_one_winner(root):
    storage.write(f"{root}/x", b"first", exclusive=True)
    with pytest.raises(FileExistsError):
        storage.write(f"{root}/x", b"second", exclusive=True)
    assert storage.read(f"{root}/x") == b"first"
    assert storage.names(root) == ["x"]


def test_listing_and_stat_agree_on_the_version(root):
    storage.write(f"{root}/a/b/c", b"1")
    storage.write(f"{root}/ab", b"a neighbour")
    (listed,) = storage.walk(f"{root}/a")
    assert listed == storage.stat(f"{root}/a/b/c")
    storage.write(f"{root}/a/b/c", b"22")
    assert storage.stat(f"{root}/a/b/c").version != listed.version


def test_one_place_has_one_spelling(tmp_path, monkeypatch):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    monkeypatch.chdir(tmp_path)
    spellings = ["real", "./link/", f"file://{tmp_path}/real", "real/../link"]
    assert {storage.canonical(text) for text in spellings} == {f"{tmp_path}/real"}
    assert storage.canonical("s3a://b/k/") == "s3://b/k"


def test_walk_follows_links_but_not_in_circles(tmp_path):
    storage.write(f"{tmp_path}/elsewhere/a", b"1")
    (folder := tmp_path / "in").mkdir()
    (folder / "link").symlink_to("../elsewhere")
    (folder / "loop").symlink_to(".")
    (folder / "dangling").symlink_to("nothing")
    os.mkfifo(folder / "pipe")
    sizes = {
        file.address.removeprefix(f"{folder}/"): file.size for file in storage.walk(str(folder))
    }
    assert sizes == {"link/a": 1, "dangling": -1, "pipe": -1}


def test_other_fsspec_stores_work():
    storage.write("memory://storage-test/a/b", b"123")
    (file,) = storage.walk("memory://storage-test")
    assert (file.address, file.size) == ("memory://storage-test/a/b", 3)
    assert storage.open_file(file.address).read() == b"123"


def test_passing_errors_are_waited_out(s3, proxy):
    verdicts = cycle([BUSY, CUT_REQUEST, CUT_ANSWER, None])
    proxy.judge = lambda _: next(verdicts)
    data = os.urandom(300_000)
    storage.write(f"{s3.url}/x", data)
    assert storage.read(f"{s3.url}/x") == data
    assert [file.size for file in storage.walk(s3.url)] == [len(data)]


def test_a_store_that_stays_down_fails_the_run(s3, proxy, monkeypatch):
    monkeypatch.setattr(retries, "PATIENCE", 0.3)
    proxy.judge = lambda _: BUSY
    with pytest.raises(RunError, match=r"cannot read s3://.*/x: Reduce your request rate"):
        storage.read(f"{s3.url}/x")


@pytest.mark.parametrize(("code", "one_file"), [("AccessDenied", True), ("ExpiredToken", False)])
def test_bad_credentials_are_not_blamed_on_a_file(s3, proxy, code, one_file):
    body = f"<Error><Code>{code}</Code><Message>No.</Message></Error>".encode()
    proxy.judge = lambda _: error_answer(403, body)
    for operation in (storage.read, storage.stat):
        with pytest.raises(UsageError, match=r"cannot read .*: No\.") as raised:
            operation(f"{s3.url}/x")
        assert isinstance(raised.value, retries.Refused) == one_file
