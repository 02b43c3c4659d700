"""How the workers of a cluster on loopback find each other.

Ray Train has them meet at torch's TCP store, which listens on every interface and has no
authentication. On one machine, a file does the same job.
"""

import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.train.torch import TorchConfig
from ray.train.torch.config import _setup_torch_process_group, _TorchBackend


@dataclass
class FileRendezvous(TorchConfig):
    folder: str = ""

    @property
    def backend_cls(self) -> type[_TorchBackend]:
        return _FileBackend


class _FileBackend(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        meeting = f"file://{Path(backend_config.folder, uuid.uuid4().hex)}"
        count = len(worker_group)
        joining = [
            worker_group.execute_single_async(
                rank, _setup_torch_process_group, backend_config.backend, rank, count, meeting
            )
            for rank in range(count)
        ]
        ray.get(joining)
