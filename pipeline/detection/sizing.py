"""How many actors of each kind fit a cluster, from two cores to many GPU nodes."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import ceil

from pipeline.errors import UsageError

THREADS_PER_DETECTOR = 1  # on a CPU; more where memory is short
DETECTOR_MEMORY = 2 << 30
CPU_CORES_PER_PREPROCESSOR = 8
PREPROCESSOR_THREADS = 4
IMAGES_PER_GPU = 64  # fewer are not worth another GPU's start
CORES_PER_GPU = 16  # enough to decode 12-megapixel photos as fast as a GPU takes them

# The pool that needs the cores reserves all but a sliver of each. The rest live in the slivers,
# so that whatever is placed first, everything fits.
CORE_SHARE = 0.98
PREPROCESSOR_SLIVER = 0.01
UNPACKER_SLIVER = 0.001

Node = Mapping[str, float]  # Ray's resources


@dataclass(frozen=True)
class Pool:
    size: int
    max_size: int  # once an autoscaler has added all that it may
    threads: int
    cpus: float
    gpus: int = 0


@dataclass(frozen=True)
class Layout:
    device: str
    preprocessors: Pool
    detectors: Pool
    unpackers: Pool


def lay_out(
    nodes: Sequence[Node], device: str, images: int | None = None, max_gpus: int | None = None
) -> Layout:
    """`images` is the total, if known. `max_gpus` may count some that an autoscaler has to add."""
    gpus = sum(int(node.get("GPU", 0)) for node in nodes)
    if device != "cpu" and (gpus or max_gpus):
        worthwhile = ceil(images / IMAGES_PER_GPU) if images else sys.maxsize
        return _on_gpus(nodes, gpus, min(max_gpus or gpus, worthwhile))
    if device == "cuda":
        raise UsageError("the cluster has no GPU; if an autoscaler can add some, give --max-gpus")
    if not (usable := [node for node in nodes if node.get("CPU", 0) >= 1]):
        raise UsageError("the cluster has no node with a CPU to run on")
    return _on_cpus(usable, images or sys.maxsize)


def _on_gpus(nodes: Sequence[Node], present: int, wanted: int) -> Layout:
    detectors = Pool(max(1, min(present, wanted)), wanted, threads=1, cpus=0, gpus=1)
    cores = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]
    if present and not cores:
        raise UsageError("the cluster has no CPU to preprocess on")
    threads = min(PREPROCESSOR_THREADS, max(cores)) if present else PREPROCESSOR_THREADS
    fitting, per_gpu = sum(count // threads for count in cores), CORES_PER_GPU // threads
    size = max(1, min(fitting, detectors.size * per_gpu))
    # Nodes still to come are taken to be like those that are here.
    max_size = max(size, size * wanted // detectors.size) if present else wanted * per_gpu
    preprocessors = Pool(size, max_size, threads, threads * CORE_SHARE)
    unpackers = Pool(2 * detectors.size, 2 * wanted, threads=1, cpus=UNPACKER_SLIVER)
    return Layout("cuda", preprocessors, detectors, unpackers)


def _on_cpus(nodes: Sequence[Node], images: int) -> Layout:
    cores = [int(node["CPU"]) for node in nodes]
    for_memory = max(map(_cores_per_detector_that_fits, nodes))
    wanted = min(max(THREADS_PER_DETECTOR, for_memory, sum(cores) // images), *cores)
    threads = next(n for n in range(wanted, min(cores) + 1) if min(cores) % n == 0)
    count = min(sum(each // threads for each in cores), images)
    feeders = ceil(count * threads / CPU_CORES_PER_PREPROCESSOR)
    preprocessors = Pool(feeders, feeders, min(PREPROCESSOR_THREADS, *cores), PREPROCESSOR_SLIVER)
    detectors = Pool(count, count, threads, threads * CORE_SHARE)
    return Layout("cpu", preprocessors, detectors, Pool(feeders, feeders, 1, UNPACKER_SLIVER))


def _cores_per_detector_that_fits(node: Node) -> int:
    return ceil(node["CPU"] / max(1, node.get("memory", sys.maxsize) // DETECTOR_MEMORY))
