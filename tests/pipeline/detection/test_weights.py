import pytest

from pipeline import UsageError, storage, weights
from tests.support.oracle import small_twins
from tests.support.results import write_files


def test_a_training_run_means_its_best_checkpoint(root):
    checkpoint = small_twins("fasterrcnn_mobilenet_v3_large_320_fpn")[1]
    storage.write(f"{root}/run/best.safetensors", checkpoint.to_bytes())
    loaded = weights.load(f"{root}/run/", labels="x,y,z")
    assert loaded.describe() == checkpoint.describe() | {"labels": ["x", "y", "z"]}


def test_wrong_weights_are_named(root):
    write_files(root, {"page.pth": "<html>"})
    with pytest.raises(UsageError, match=f"cannot use {root}/page.pth"):
        weights.load(f"{root}/page.pth")
    with pytest.raises(UsageError, match=r"no weights at .*fasterrcnn_resnet50_fpn_v2"):
        weights.load(f"{root}/nothing")


@pytest.mark.parametrize(
    "text",
    ["red cell\nTV/monitor", "\ufeffred cell\r\n\r\n TV/monitor \r\n", 'red cell, "TV/monitor",\n'],
)
def test_label_files_as_people_save_them(tmp_path, text):
    write_files(tmp_path, {"classes": text})
    assert weights.class_names(tmp_path / "classes") == ["red cell", "TV/monitor"]


def test_labels_as_text():
    assert weights.class_names("red cell, TV/monitor") == ["red cell", "TV/monitor"]
    with pytest.raises(UsageError, match=r"cannot read .*missing\.txt"):
        weights.class_names("missing.txt")
