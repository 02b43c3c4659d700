"""How many workers a cluster gets, and what each one reserves."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pipeline.errors import UsageError

_LOADERS_PER_GPU = 4


@dataclass(frozen=True)
class Placement:
    workers: int
    gpu: bool
    cpus: float  # for each worker, its loading actors included

    @property
    def resources(self) -> dict[str, float]:
        return {"CPU": self.cpus, "GPU": int(self.gpu)}

    @property
    def threads(self) -> int:
        return 1 if self.gpu else max(1, int(self.cpus))

    @property
    def loaders(self) -> int:
        return max(1, int(self.cpus) - 1) if self.gpu else 1

    @property
    def default_batch_size(self) -> int:
        return 4 * self.workers if self.gpu else max(2, self.workers)


def place(
    nodes: Sequence[Mapping[str, float]], workers: int | None, device: str, *, can_grow: bool
) -> Placement:
    """Given each node's resources. By default a worker for each GPU or, with none, each node."""
    with_gpus = [node for node in nodes if node.get("GPU")]
    if device == "cuda" or (device == "auto" and with_gpus):
        gpus = int(sum(node["GPU"] for node in with_gpus))
        workers = workers or max(1, gpus)
        if workers > gpus and not can_grow:
            raise UsageError(f"{workers} workers need a GPU each, and this machine has {gpus}")
        spare = min((node.get("CPU", 0) // node["GPU"] for node in with_gpus), default=2)
        return Placement(workers, gpu=True, cpus=min(spare, 1 + _LOADERS_PER_GPU))

    cpus = [node["CPU"] for node in nodes if node.get("CPU")] or [1]
    workers = workers or len(cpus)
    # The largest equal reservation that fits: whole cores if possible, else halves, quarters...
    sizes = [*range(int(max(cpus)), 0, -1), *(2.0**-n for n in range(1, 5))]
    fitting = (size for size in sizes if sum(count // size for count in cpus) >= workers)
    if (size := next(fitting, None)) is None:
        raise UsageError(f"{workers} workers are too many for {sum(cpus):g} CPUs")
    return Placement(workers, gpu=False, cpus=size)
