import html
import json
import re
import shutil
import subprocess
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from pipeline import UsageError, report, storage
from pipeline.reporting import survey
from pipeline.tables import Output
from tests.support.results import coco_labels, picture, write_files, write_run

MARKUP = "<img src=x onerror=\"document.title='ran'\">'{{7*7}}&amp;"
CLOSING = "</script></style><b id=injected>"
BOX = (20, 10, 60, 50)
RECORD = {"status": "finished", "started": "2026-01-02T03:04:05", "processed": 3, "seconds": 2}

# Works the report's controls from a surrounding page, and prints what it then sees.
DRIVER = """<iframe src="report.html" width="1300" height="900"></iframe><pre></pre><script>
onload = () => {
  const page = frames[0].document, control = (id) => page.getElementById(id);
  const visible = (selector) => [...page.querySelectorAll(selector)].filter((e) => e.offsetWidth);
  const after = (id, property, value) => {
    control(id)[property] = value;
    control(id).dispatchEvent(new Event("input", {bubbles: true}));
    return [visible("#gallery figure").length, visible("#gallery .box").map((b) => b.textContent)];
  };
  const frame = page.querySelector("#gallery .frame").getBoundingClientRect();
  const box = visible("#gallery .box")[0].getBoundingClientRect();
  document.querySelector("pre").textContent = JSON.stringify({
    title: page.title,
    injected: page.querySelectorAll("#injected, [onerror]").length,
    widths: [...page.images].map((image) => image.naturalWidth),
    captions: visible("#gallery figcaption").map((caption) => caption.textContent),
    box: [box.left - frame.left, box.top - frame.top, box.width, box.height]
      .map((length) => Math.round(length * 200 / frame.width)),
    strict: after("score", "value", 0.85),
    loose: after("score", "value", 0.1),
    one_class: after("class", "selectedIndex", 1),
  });
};
</script>"""


def sample_run(root):
    """Three pictures with awkward names, two failures, and labels that disagree twice."""
    names = ("a.jpg", f"{MARKUP}.jpg", "empty.jpg")
    objects = {names[0]: [(1, [20, 10, 40, 40])], names[1]: [], names[2]: [(1, [5, 5, 50, 50])]}
    files = dict.fromkeys(names, picture()) | {"val.json": coco_labels(objects, {1: CLOSING})}
    folder = write_files(f"{root}/set", files)
    found = {
        f"{folder}/{names[0]}": [(CLOSING, BOX, 0.9), ("cat", BOX, 0.2)],
        f"{folder}/{names[1]}": [(CLOSING, BOX, 0.6)],
        f"{folder}/{names[2]}": [],
        f"{folder}/x.jpg": f"the file is damaged: {MARKUP}",
        f"{folder}/y.jpg": "the file is damaged: otherwise",
    }
    output = write_run(f"{root}/out", found, ("cat", CLOSING), parts=2)
    record = RECORD | {"time": {"detecting": 150}, "ignored": {MARKUP: 4}}
    idle = record | {"processed": 0, "time": {"planning": 1}}
    write_files(output, {"_rayrcnn/runs/1.json": record, "_rayrcnn/runs/2.json": idle})
    return output, folder


def words(address):
    page = re.sub(r"<(style|script)>.*?</\1>", "", storage.read(address).decode(), flags=re.S)
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())


def test_the_page_has_totals_failures_time_and_mistakes(tmp_path):
    output, dataset = sample_run(tmp_path)
    summary = report(output, tmp_path / "report.html", dataset=dataset)
    text = words(summary.file)
    assert "5 images 3 detections 2 failed 1.5 images a second 0.505 AP" in text
    assert f"Detections by class {CLOSING} 2 cat 1" in text
    assert "2 the file is damaged" in text and "detecting 2.5 min" in text
    assert re.search(r"Worst misses.* empty\.jpg Worst false alarms.* 0\.60 <img", text)
    assert (summary.pictures, summary.unreadable) == (5, 0)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_in_a_browser_names_stay_text_and_the_filters_work(tmp_path):
    output, dataset = sample_run(tmp_path)
    report(output, tmp_path / "report.html", dataset=dataset)
    (tmp_path / "driver.html").write_text(DRIVER)
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--allow-file-access-from-files"]
    flags += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    flags += [f"--user-data-dir={tmp_path}/profile", "--dump-dom"]
    command = ["chromium", *flags, (tmp_path / "driver.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=180).stdout
    seen = json.loads(html.unescape(re.search(r"<pre>(.*?)</pre>", dom)[1]))

    assert (seen["title"], seen["injected"]) == (f"Detections in {output}", 0)
    assert len(seen["widths"]) == 5 and all(seen["widths"])
    assert set(seen["captions"]) == {"a.jpg", f"{MARKUP}.jpg", "empty.jpg"}
    assert seen["box"] == [20, 10, 40, 40]
    assert seen["strict"] == [3, [f"{CLOSING} 0.90"]]
    assert len(seen["loose"][1]) == 3
    assert seen["one_class"][0] == 2 and "cat 0.20" not in seen["one_class"][1]


def test_a_large_run_is_sampled_but_its_totals_are_exact(tmp_path, monkeypatch):
    found = {f"/{i}.jpg": [("cat", BOX, 0.9)] * 3 if i % 50 else "it is empty" for i in range(400)}
    output = Output(write_run(tmp_path / "out", found, ["cat"], parts=4))
    for file in (tmp_path / "out/detections").iterdir():
        pq.write_table(pq.read_table(file), file, row_group_size=20)  # cuts through images
    monkeypatch.setattr(survey, "_ENOUGH_ROWS", 100)

    seen = survey.survey(output)
    assert (seen.images, seen.failed, seen.detections) == (400, 8, 1176)
    assert 100 <= len(seen.sample) <= 160
    assert {entry["counts"] for entry in seen.showable["image"].value_counts().to_pylist()} == {3}
    assert "cat ≈ 1,176" in words(report(output.folder, tmp_path / "a.html", pictures=0).file)


def test_a_rare_class_reaches_a_small_gallery(tmp_path):
    folder = write_files(tmp_path, {f"{i}.jpg": picture() for i in range(30)})
    found = {f"{folder}/{i}.jpg": [("owl" if i == 17 else "cat", BOX, 0.6)] for i in range(30)}
    output = write_run(tmp_path / "out", found, ["cat", "owl"])
    assert "owl 0.60 17.jpg" in words(report(output, tmp_path / "a.html", pictures=2).file)


def test_images_that_are_gone_or_changed_are_left_out(tmp_path):
    output, folder = sample_run(tmp_path)
    Path(folder, "a.jpg").unlink()
    write_files(folder, {"empty.jpg": picture((50, 50))})
    summary = report(output, tmp_path)
    assert (summary.file, summary.pictures) == (f"{tmp_path}/report.html", 1)
    assert "2 pictures are left out" in words(summary.file)


@pytest.mark.parametrize("rows, pictures", [([], 1), ("the file is empty", 0)])
def test_a_run_without_detections(tmp_path, rows, pictures):
    files = {"a.jpg": picture(), "val.json": coco_labels({"a.jpg": []}, {1: "cat"})}
    folder = write_files(tmp_path / "set", files)
    output = write_run(tmp_path / "out", {f"{folder}/a.jpg": rows}, ["cat"])
    summary = report(output, tmp_path / "a.html", dataset=folder)
    assert summary.pictures == pictures and "0 detections" in words(summary.file)


def test_from_a_bucket_to_a_bucket(s3):
    output, dataset = sample_run(s3.url)
    summary = report(output, f"{s3.url}/report.html", dataset=dataset)
    assert summary.pictures == 5 and "0.505 AP" in words(summary.file)


def test_a_label_file_named_as_the_page_is_not_overwritten(tmp_path):
    output, folder = sample_run(tmp_path)
    with pytest.raises(UsageError, match=r"must end in \.html"):
        report(output, f"{folder}/val.json")
    assert json.loads(Path(folder, "val.json").read_text())["images"]
