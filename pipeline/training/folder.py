"""The files of a RUN. Each is written whole, and the state is what commits progress."""

import io
import json
import time
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import torch

from model import Checkpoint
from pipeline import storage
from pipeline.errors import UsageError
from pipeline.retries import Missing
from pipeline.training.settings import Settings
from pipeline.weights import BEST

LAST = "last.safetensors"
SETTINGS = "settings.json"
HISTORY = "history.json"
STATE = "resume.pt"


@dataclass
class History:
    epochs: list[dict[str, Any]] = field(default_factory=list)  # epoch, loss, ap, ap50
    unreadable: dict[str, str] = field(default_factory=dict)
    losses: list[float] = field(default_factory=list)  # of each step in the epoch under way

    @property
    def best(self) -> dict[str, Any]:
        """Of equals, and so without validation, the latest."""
        return max(reversed(self.epochs), key=lambda epoch: epoch["ap"] or 0)


class State(NamedTuple):
    checkpoint: Checkpoint
    learner: dict[str, Any] | None  # None before the first step
    history: History


class RunFolder:
    def __init__(self, address: str) -> None:
        self.address = address

    def __truediv__(self, name: str) -> str:
        return storage.join(self.address, name)

    def settings(self) -> Settings | None:
        """Those of the run in here, or None until one has saved any training."""
        if not (storage.stat(self / LAST) or storage.stat(self / BEST)):
            return None
        try:
            return Settings(**json.loads(storage.read(self / SETTINGS)))
        except (Missing, ValueError, TypeError) as error:
            raise UsageError(
                f"{self.address} holds checkpoints but no readable {SETTINGS}; choose another RUN"
            ) from error

    def history(self) -> History:
        try:
            return History(**json.loads(storage.read(self / HISTORY)))
        except Missing:
            return History()

    def begin(self, settings: Settings, start: Checkpoint) -> None:
        self._write_json(SETTINGS, settings)
        self._write_state(State(start, None, History()))
        storage.delete(self / HISTORY)

    def load(self, settings: Settings) -> State:
        try:
            saved = torch.load(io.BytesIO(storage.read(self / STATE)), "cpu", weights_only=True)
        except Missing as error:
            raise UsageError(
                f"a worker finds no {self / STATE}; on several nodes, RUN must be a bucket or a "
                "shared disk"
            ) from error
        classes = tuple(settings.labels), tuple(settings.label_ids)
        checkpoint = Checkpoint(settings.architecture, saved["weights"], *classes)
        return State(checkpoint, saved["learner"], History(**saved["history"]))

    def save(self, state: State, *, is_best: bool) -> None:
        data = state.checkpoint.to_bytes()
        for name in (BEST, LAST) if is_best else (LAST,):
            storage.write(self / name, data)
        self._write_state(state)
        self.write_history(state.history)

    def write_history(self, history: History) -> None:
        self._write_json(HISTORY, history)

    def write_scalars(self, scalars: list[tuple[int, str, float]]) -> None:
        """Add (step, name, value) to the TensorBoard log. Steps done again replace their file."""
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        records = RecordWriter(data := io.BytesIO())
        for step, name, value in scalars:
            summary = {"value": [{"tag": name, "simple_value": value}]}
            event = Event(wall_time=time.time(), step=step, summary=summary)
            records.write(event.SerializeToString())
        name = f"tensorboard/events.out.tfevents.{scalars[0][0]:010}"
        storage.write(self / name, data.getvalue())

    def finish(self) -> None:
        storage.delete(self / STATE)  # three times the size of a checkpoint, and of no more use

    def _write_state(self, state: State) -> None:
        saved = {"learner": state.learner, "history": asdict(state.history)}
        torch.save({"weights": state.checkpoint.weights, **saved}, data := io.BytesIO())
        storage.write(self / STATE, data.getbuffer())

    def _write_json(self, name: str, record: Settings | History) -> None:
        storage.write(self / name, json.dumps(asdict(record), indent=2).encode())
