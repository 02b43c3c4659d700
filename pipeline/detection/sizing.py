"""How many actors of each kind fit a cluster, from two cores to many GPU nodes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import ceil

from pipeline.errors import UsageError

THREADS_PER_DETECTOR = 1  # on a CPU; more where memory is short
DETECTOR_MEMORY = 2 << 30
CPU_DETECTORS_PER_PREPROCESSOR = 8
PREPROCESSOR_THREADS = 4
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
    unpackers: int


def lay_out(
    nodes: Sequence[Node], possible: Sequence[Node], device: str, images: int | None = None
) -> Layout:
    """`possible` are the nodes that an autoscaler may run; `images` is the total, if known."""
    everything = [*nodes, *possible]
    has_gpus = any(node.get("GPU", 0) >= 1 for node in everything)
    if device == "cuda" and not has_gpus:
        raise UsageError("--device cuda was asked for, but the cluster has no GPU and can add none")
    if not (cores := [int(node["CPU"]) for node in everything if node.get("CPU", 0) >= 1]):
        raise UsageError("the cluster has no node with a CPU to run on, and can add none")

    def count(resource: str, each: int, limit: float) -> tuple[int, int]:
        now, later = (sum(int(n.get(resource, 0)) // each for n in ns) for ns in (nodes, possible))
        return int(max(1, min(now, limit))), int(max(1, min(max(now, later), limit)))

    limit = images or float("inf")
    if has_gpus and device != "cpu":
        detectors = Pool(*count("GPU", 1, ceil(images / 64) if images else limit), 1, 0, gpus=1)
        threads = min(PREPROCESSOR_THREADS, *cores)
        per_gpu = CORES_PER_GPU // threads
        size, max_size = count("CPU", threads, detectors.max_size * per_gpu)
        size = min(size, detectors.size * per_gpu)
        preprocessors = Pool(size, max_size, threads, threads * CORE_SHARE)
        return Layout("cuda", preprocessors, detectors, 2 * detectors.max_size)

    short_of_memory = max(map(_cores_per_detector_that_fits, everything))
    spare = int(sum(node.get("CPU", 0) for node in nodes) // limit)
    wanted = min(max(THREADS_PER_DETECTOR, short_of_memory, spare), *cores)
    threads = next(n for n in range(wanted, min(cores) + 1) if min(cores) % n == 0)
    detectors = Pool(*count("CPU", threads, limit), threads, threads * CORE_SHARE)
    size, max_size = (
        ceil(n * threads / CPU_DETECTORS_PER_PREPROCESSOR)
        for n in (detectors.size, detectors.max_size)
    )
    preprocessors = Pool(size, max_size, min(PREPROCESSOR_THREADS, *cores), PREPROCESSOR_SLIVER)
    return Layout("cpu", preprocessors, detectors, max_size)


def _cores_per_detector_that_fits(node: Node) -> int:
    fitting = node["memory"] // DETECTOR_MEMORY if node.get("memory") else node.get("CPU", 0)
    return ceil(node.get("CPU", 0) / max(1, fitting))
