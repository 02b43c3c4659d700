"""Small training runs in this process, without Ray."""

from dataclasses import replace

from model import initial_checkpoint, load_checkpoint
from pipeline.demo import WEIGHTS
from pipeline.training.folder import RunFolder
from pipeline.training.loop import Loop
from pipeline.training.settings import Settings

SETTINGS = Settings(
    init=str(WEIGHTS),
    epochs=2,
    seed=0,
    preset="fasterrcnn_tiny",
    min_size=192,
    max_size=320,
    batch_size=3,
    learning_rate=1e-4,
    labels=[],
    label_ids=[],
    data={},
    asked={},
)


def begin(run, train, **changes):
    """Set up a run that fine-tunes the demo's checkpoint."""
    classes = {"labels": list(train.labels), "label_ids": list(train.label_ids)}
    settings = replace(SETTINGS, **classes, **changes)
    source = "random" if settings.init == "random" else load_checkpoint(WEIGHTS)
    folder = RunFolder(str(run))
    folder.begin(settings, initial_checkpoint(settings.architecture, **classes, source=source))
    return folder, settings


def carry_on(folder, settings, train, val=None, *, dies_after=None, precision="fp32"):
    """Run to the end, or die on asking for one work too many. Returns what the user is told."""
    told = []
    loop = Loop(folder, settings, train, val, precision=precision, tell=told.append)

    def works():
        yield from (loop.loader[index] for index in loop.remaining[:dies_after])
        raise InterruptedError

    loop.run(works())
    return [event for event in told if isinstance(event, str)]
