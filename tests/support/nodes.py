"""Several Ray nodes on this machine. Use with the `no_ray` fixture."""

import os
from contextlib import contextmanager
from unittest.mock import patch

from pipeline.loopback import LoopbackCluster

_NOTICE_DEAD_NODES_SOON = {
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "500",
}


@contextmanager
def several_nodes(*cpus, head_cpus=0):
    """Yield the cluster and its nodes besides the head, one for each count in `cpus`.

    RAY_ADDRESS names it meanwhile, so the product joins it, from this process or a child.
    """
    memory = {"object_store_memory": 300 * 2**20}
    with (
        patch.dict(os.environ, _NOTICE_DEAD_NODES_SOON),
        LoopbackCluster(num_cpus=head_cpus, **memory) as cluster,
        patch.dict(os.environ, cluster.environment),
    ):
        yield cluster, [cluster.add_node(num_cpus=count, **memory) for count in cpus]
