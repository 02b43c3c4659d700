import random

import pytest

from pipeline import UsageError
from pipeline.detection.sizing import lay_out


def node(cpus, gpus=0, gigabytes=None):
    return {"CPU": cpus, "GPU": gpus, "memory": (gigabytes or 4 * cpus + 1) << 30}


def test_cpu_detectors_get_every_core():
    for nodes, images, expected in [
        ([node(2)], None, (2, 1)),
        ([node(1)], None, (1, 1)),
        ([node(0), node(8), node(8)], None, (16, 1)),
        ([node(16, gigabytes=9)], None, (4, 4)),
        ([node(16)], 2, (2, 8)),
    ]:
        detectors = lay_out(nodes, "auto", images).detectors
        assert (detectors.size, detectors.threads) == expected


def test_each_gpu_gets_a_detector():
    layout = lay_out([node(0), *[node(48, 4)] * 6], "auto")
    assert (layout.device, layout.detectors.size, layout.preprocessors.size) == ("cuda", 24, 72)
    assert lay_out([node(8, 1)], "cpu").detectors.gpus == 0


def test_gpus_that_an_autoscaler_can_add_count():
    layout = lay_out([node(0)], "auto", max_gpus=10)
    assert (layout.device, layout.detectors.size, layout.detectors.max_size) == ("cuda", 1, 10)
    layout = lay_out([node(0), node(8, 1)], "auto", max_gpus=10)
    assert (layout.preprocessors.size, layout.preprocessors.max_size) == (2, 20)
    assert lay_out([node(32, 8)], "auto", max_gpus=2).detectors.max_size == 2


@pytest.mark.parametrize(("nodes", "device"), [([node(4)], "cuda"), ([node(0)], "auto")])
def test_what_can_never_run_is_refused(nodes, device):
    with pytest.raises(UsageError, match="the cluster has no"):
        lay_out(nodes, device)


def test_everything_fits_in_any_order_of_placement():
    chance = random.Random(0)
    for _ in range(500):
        gpus = chance.choice([0, 0, 1, 4])
        nodes = [
            node(chance.choice([1, 2, 3, 8, 64]), gpus, chance.choice([2, 16, 256]))
            for _ in range(chance.randint(1, 4))
        ]
        layout = lay_out(nodes, "auto", chance.choice([None, 1, 5, 1000]))
        pools = layout.detectors, layout.preprocessors, layout.unpackers
        wanted = [pool.cpus for pool in pools for _ in range(pool.size)]
        chance.shuffle(wanted)
        free = [node["CPU"] for node in nodes]
        for cpus in wanted:
            fitting = [i for i, left in enumerate(free) if left >= cpus]
            assert fitting, (nodes, layout)
            free[chance.choice(fitting)] -= cpus
