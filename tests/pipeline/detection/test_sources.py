import gzip
import os
import random
import tarfile
from collections import Counter

import pytest

import model
from pipeline import UsageError, storage
from pipeline.sources import Catalog, read_images, read_shard
from tests.support.buckets import parquet_of, photo, photos, tar_of
from tests.support.results import write_files


def listed(root, pattern="", **options):
    catalog = Catalog(root + pattern, **options)
    names = [file.address.removeprefix(f"{root}/") for page in catalog.pages() for file in page]
    return sorted(names), catalog.ignored


def members(folder, name, data, **options):
    storage.write(address := f"{folder}/{name}", data)
    found = read_shard(storage.stat(address), **options)
    return [(member.address.removeprefix(address), member.data or member.error) for member in found]


def test_what_is_ignored_is_counted_by_reason(root):
    images = ["a/B.JPG", "a/b/c/.hidden.png", "no-suffix", "odd.name"]
    others = {"dir/._a.jpg": "x", ".DS_Store": "x", "a.json": "{}", "b.json": "{}", "README": "x"}
    shards = {"s.tar.gz": tar_of({}, "w:gz"), "p.parquet": parquet_of(pixels=[photo(1)])}
    others["meta.parquet"] = parquet_of(url=["x"], md5=[b"0123"])
    write_files(root, dict.fromkeys(images, photo(1)) | others | shards)
    assert listed(root) == (
        sorted([*images, *shards]),
        {"macOS metadata": 1, "hidden file": 1, ".json file": 2}
        | {"not an image": 1, "Parquet without images": 1},
    )


def test_patterns(root):
    files = ["2025/a.jpg", "2026-01/a.jpg", "2026-01/x/b.png", "2026-02/c.jpg", "[raw]/d.jpg"]
    write_files(root, dict.fromkeys([*files, "r/e.jpg"], photo(1)))
    for pattern, expected in {
        "/2026-*": files[1:4],
        "/2*/*.jpg": [files[0], files[1], files[3]],
        "/**/*.png": [files[2]],
        "/202[5]/?.jpg": [files[0]],
        "/[raw]": [files[4]],
        "/[raw]/*.jpg": [files[4]],
        "/2025/a.jpg": [files[0]],
    }.items():
        assert listed(root, pattern)[0] == expected, pattern
    for nothing in ("/202", "/*.tif"):
        with pytest.raises(UsageError, match="no files at"):
            Catalog(root + nothing)


@pytest.mark.parametrize("mode", ["w", "w:gz", "w:bz2", "w:xz"])
def test_each_tar_member_is_an_image_of_its_own(tmp_path, mode):
    names = ["./a.1.jpg", "a.2.jpg", "é #/" + "x" * 200 + ".png", "a.2.jpg", "bare"]
    others = [("a.1.json", b"{}"), ("._a.1.jpg", b"x"), ("inner.tar", b"x"), ("NOTES", b"x")]
    data, ignored = (
        tar_of([*zip(names, map(photo, range(5)), strict=True), *others], mode),
        Counter(),
    )
    addresses = ["#a.1.jpg", "#a.2.jpg", f"#{names[2]}", "#a.2.jpg#2", "#bare"]
    expected = list(zip(addresses, map(photo, range(5)), strict=True))
    assert members(tmp_path, "s.tar", data, ignored=ignored) == expected
    assert ignored == {
        ".json file": 1,
        "macOS metadata": 1,
        "shard in a shard": 1,
        "not an image": 1,
    }


def test_a_tar_cut_anywhere_gives_its_whole_members_and_an_error(tmp_path):
    files = photos(range(3))
    data, stride = tar_of(files), 2 * tarfile.BLOCKSIZE
    for length in [*range(0, 3 * stride + 1, 256), *random.Random(0).sample(range(3 * stride), 20)]:
        *found, (address, error) = members(tmp_path, "s.tar", data[:length])
        ends = [i * stride + tarfile.BLOCKSIZE + len(file) for i, file in enumerate(files.values())]
        assert [file for _, file in found] == list(files.values())[: sum(e <= length for e in ends)]
        assert address == "" and "cut short" in error, length


def test_damage_is_never_taken_for_the_end(tmp_path):
    data = tar_of({f"{i}.jpg": os.urandom(400) for i in range(60)})
    packed = gzip.compress(data)
    for damaged in (
        data[:2048] + b"x" * 512 + data[2560:],
        packed[:-5],
        packed[:15_000],
        b"<html>",
    ):
        assert "damaged" in members(tmp_path, "s.tar", damaged)[-1][1]
    assert "damaged" in members(tmp_path, "p.parquet", parquet_of(image=[b"x"])[:-9])[-1][1]
    assert members(tmp_path, "s.tar", tar_of({"a.txt": b"x"})) == [
        ("", "the shard holds no images")
    ]


def test_tars_joined_with_cat_are_read_to_the_end(tmp_path):
    joined = tar_of(photos([1])) + tar_of(photos([2]))
    assert members(tmp_path, "s.tar", joined) == [("#1.png", photo(1)), ("#2.png", photo(2))]


def test_a_member_over_the_limit_fails_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(model, "MAX_IMAGE_BYTES", 1000, raising=False)
    big, small = members(tmp_path, "s.tar", tar_of({"big.jpg": bytes(1001), "1.png": photo(1)}))
    assert "too large: 1,001 bytes" in big[1] and small[1] == photo(1)


@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: {"bytes": data, "path": "p"}])
def test_parquet_rows_are_addressed_by_number(root, wrap):
    data = parquet_of(id=range(46), photo=[*map(wrap, [*map(photo, range(45)), None])])
    expected = [(f"#{i}", photo(i)) for i in range(45)] + [("#45", "the row holds no image bytes")]
    assert members(root, "p.parquet", data) == expected


def test_a_shard_is_streamed(s3, proxy, monkeypatch):
    monkeypatch.setattr("pipeline.sources.shards.READ_AHEAD", 1 << 16)
    storage.write(f"{s3.url}/s.tar", tar_of({f"{i}.jpg": bytes(10_000) for i in range(100)}))
    reads = []
    proxy.judge = lambda request: reads.append(request) if request.method == "GET" else None
    images = read_shard(storage.stat(f"{s3.url}/s.tar"))
    assert next(images).data and len(reads) == 1
    assert len(list(images)) == 99 and 10 < len(reads) < 25


def test_images_are_found_again_by_address(tmp_path):
    root = write_files(tmp_path, {"a#b.png": photo(9), "s.tar": tar_of(photos(range(3)))})
    shard = f"{root}/s.tar"
    rows = [(f"{root}/a#b.png", None), (f"{shard}#1.png", shard), (f"{root}/gone.png", None)]
    assert read_images(rows) == {rows[0][0]: photo(9), rows[1][0]: photo(1)}
