import gzip
import random

import pytest

from pipeline import UsageError, storage
from pipeline.sources import Catalog
from pipeline.sources.catalog import _Seen
from tests.support.buckets import parquet_of, photo
from tests.support.results import write_files

NAMES = ["a b.jpg", "é/c,d+%.png"]


def sources(manifest):
    return [file[:3] for page in Catalog(manifest, manifest=True).pages() for file in page]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("m.txt", "a b.jpg\né/c,d+%.png"),
        ("m.txt", '\ufeff# tonight\r\n\r\n  ./a b.jpg \r\n"{root}/é/c,d+%.png"\r\na b.jpg\r\n'),
        ("m.csv", 'id,Path\n1,a b.jpg\n2,"é/c,d+%.png"\n'),
        ("m.csv", "\ufeffImage URL;note\r\n{root}/a b.jpg;x\r\n;\r\né/c,d+%.png;y\r\n"),
        ("m.csv", 'My photos,\n\nid,file\n1,a b.jpg\n2,"é/c,d+%.png"\n'),
        ("m.csv", "sep=;\nid;file\n1;a b.jpg\n2;é/c,d+%.png\n"),
        ("m.csv", 'photo,label\na b.jpg,cat\n"é/c,d+%.png",dog\n'),
        ("m.csv", 'cat,a b.jpg\ndog,"é/c,d+%.png"\n'),
        ("m.csv", '"cat","a b.jpg"\n"dog","é/c,d+%.png"\n'),
        ("m.tsv", "file\tsize\na b.jpg\t1\né/c,d+%.png\t2\n"),
    ],
)
def test_lists_as_people_save_them(tmp_path, name, text):
    files = dict.fromkeys(NAMES, photo(1))
    root = write_files(tmp_path, files | {name: text.format(root=tmp_path)})
    assert sources(f"{root}/{name}") == [storage.stat(f"{root}/{name}") for name in NAMES]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("m.txt", "a.jpg".encode("utf-16"), "not UTF-8"),
        ("m.txt", "x" * 70_000, "lines under"),
        ("m.csv", "a.jpg,b.jpg\n", "which column"),
        ("m.csv", "path\na,b.jpg\n", "more columns"),
        ("m.json", "[]", "S3 Inventory"),
        ("m.parquet", parquet_of(n=[1]), "no column of addresses"),
        ("m.txt.gz", "a.jpg", "Not a gzipped file"),
    ],
    ids=range(7),
)
def test_unusable_lists_name_the_cause(tmp_path, name, content, cause):
    with pytest.raises(UsageError, match=cause):
        sources(f"{write_files(tmp_path, {name: content})}/{name}")


def test_inventories_give_what_a_listing_would_without_asking(s3, proxy):
    write_files(s3.url, dict.fromkeys(NAMES, photo(1)))
    files = [storage.stat(f"{s3.url}/{name}") for name in NAMES]
    _, size, etag = files[0]
    keys = {"a+b.jpg": "true", "%C3%A9/c%2Cd%2B%25.png": "true", "old.jpg": "false"}
    rows = "".join(f'"{s3.name}","{k}","{new}","{size}","{etag}"\n' for k, new in keys.items())
    report = {
        "destinationBucket": f"arn:aws:s3:::{s3.name}",
        "fileFormat": "CSV",
        "fileSchema": "Bucket, Key, IsLatest, Size, ETag",
        "files": [{"key": "data/0.csv.gz"}],
    }
    table = parquet_of(bucket=[s3.name] * 2, key=NAMES, size=[size] * 2, e_tag=[etag] * 2)
    reports = {"manifest.json": report, "data/0.csv.gz": gzip.compress(rows.encode())}
    write_files(s3.url, reports | {"0.parquet": table})

    asked = []
    proxy.judge = lambda request: asked.append(request.path)
    assert sources(f"{s3.url}/manifest.json") == sources(f"{s3.url}/0.parquet") == files
    assert not any(path.endswith(".png") for path in asked)
    with pytest.raises(UsageError, match=r"manifest\.json"):
        sources(f"{s3.url}/data/0.csv.gz")


def test_seen_agrees_with_a_set():
    chance, seen, oracle = random.Random(0), _Seen(), set()
    for _ in range(200):
        texts = [str(chance.randrange(3000)) for _ in range(chance.randrange(40))]
        assert seen.add(texts).tolist() == [t not in oracle and not oracle.add(t) for t in texts]
