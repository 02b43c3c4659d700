import re

import pytest

from model import Detector
from pipeline.datasets import open_dataset
from pipeline.demo import WEIGHTS
from pipeline.demo.__main__ import main
from tests.support.oracle import has_twin


def test_shipped_checkpoint_finds_the_objects_of_new_scenes(scenes):
    assert WEIGHTS.stat().st_size <= 5e6
    detector, dataset = Detector(WEIGHTS, score_threshold=0.5), open_dataset(scenes).read("val")
    hits, detections = [], 0
    for sample in map(dataset.__getitem__, range(len(dataset))):
        found = detector(sample.image)
        truths = sample.boxes, [1.0] * len(sample.boxes), sample.classes
        hits += list(
            has_twin(truths, (found.boxes, found.scores, found.label_ids), pixels=6, score=1)
        )
        detections += len(found.scores)
    assert sum(hits) >= 0.9 * max(len(hits), detections) > 0


@pytest.mark.slow
def test_demo_prints_what_it_found_and_its_ap(tmp_path, ray_cluster, capsys):
    main(str(tmp_path))
    printed = capsys.readouterr().out
    assert "200 processed" in printed and re.search(r"\d+ × sailboat", printed)
    assert float(re.search(r"AP ([\d.]+)", printed)[1]) > 0.9
    assert (tmp_path / "report.html").stat().st_size
