import io
import tarfile

import pytest

from pipeline import RunError, pack, storage
from tests.support.buckets import photo, photos, query
from tests.support.results import write_files


def unpacked(dest):
    files = []
    for name in storage.names(dest):
        if name.endswith(".tar"):
            with tarfile.open(fileobj=io.BytesIO(storage.read(f"{dest}/{name}"))) as tar:
                files += [(info.name, tar.extractfile(info).read()) for info in tar]
    return sorted(files)


def test_shards_hold_each_image_once_and_give_the_same_boxes(detect, root):
    files = photos(range(9), "é #/{}.png")
    source, dest = write_files(f"{root}/in", files | {"a.txt": "x"}), f"{root}/shards"
    summary = pack(source, dest, shard_mb=0.004)
    assert (summary.packed, summary.shards, summary.ignored) == (9, 3, {".txt file": 1})

    write_files(source, more := photos([9]))
    summary = pack(source, dest)
    assert (summary.packed, summary.skipped) == (1, 9)
    assert unpacked(dest) == sorted((files | more).items())

    detect(source, f"{root}/loose"), detect(dest, f"{root}/packed")
    sql = "select * exclude (image) from detections order by all"
    assert query(f"{root}/loose", sql) == query(f"{root}/packed", sql) != []


def test_what_could_not_be_packed_fails_the_command(tmp_path):
    source, dest = write_files(tmp_path / "in", photos([1])), str(tmp_path / "in" / "shards")
    pack(f"{source}/*.png", dest)
    write_files(source, {"1.png": photo(2), "2.png": photo(2)})
    (tmp_path / "in" / "3.png").symlink_to("nothing")
    with pytest.raises(RunError, match=r"packed 1 images, but not 2, such as .*1\.png: it changed"):
        pack(source, dest)
    assert unpacked(dest) == sorted(photos([1, 2]).items())
