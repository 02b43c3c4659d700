#!/usr/bin/env python
"""Train on your own labels."""

from typing import Annotated

from typer import Argument, Option

import pipeline
from jobs.shell import Json, run, show


def train(
    dataset: Annotated[
        str, Argument(envvar="RAYRCNN_DATASET", help="Images with COCO, VOC or YOLO labels.")
    ],
    folder: Annotated[
        str, Argument(envvar="RAYRCNN_RUN", metavar="RUN", help="Where checkpoints and logs go.")
    ],
    init: Annotated[
        str, Option(help="Start from coco, imagenet, random, a checkpoint, or another RUN.")
    ] = "coco",
    preset: Annotated[
        str | None, Option(help="The architecture. By default that of --init, or ResNet-50 FPN v2.")
    ] = None,
    split: Annotated[str | None, Option(help="The part to train on. By default train.")] = None,
    val_split: Annotated[
        str | None, Option(help="The part to score each epoch. By default val, if there is one.")
    ] = None,
    epochs: int = 12,
    batch_size: Annotated[
        int | None, Option(help="Images in a step, over all workers. By default 4 for each GPU.")
    ] = None,
    learning_rate: Annotated[
        float | None, Option(help="AdamW's peak. By default it follows --init and the batch size.")
    ] = None,
    min_size: Annotated[int | None, Option(help="Resize the short side to this.")] = None,
    max_size: Annotated[int | None, Option(help="But keep the long side within this.")] = None,
    seed: int = 0,
    workers: Annotated[
        int | None, Option(help="By default one for each GPU or, with none, each node.")
    ] = None,
    device: Annotated[str, Option(help="auto, cpu or cuda.")] = "auto",
    precision: Annotated[str, Option(help="auto, fp32, fp16 or bf16.")] = "auto",
    json: Json = False,
) -> None:
    """Train on your own labels. Run the same command again to resume."""
    summary = pipeline.train(
        dataset,
        folder,
        init=init,
        preset=preset,
        split=split,
        val_split=val_split,
        epochs=epochs,
        batch_size=batch_size,
        learning_rate=learning_rate,
        min_size=min_size,
        max_size=max_size,
        seed=seed,
        workers=workers,
        device=device,
        precision=precision,
    )
    show(summary, as_json=json)


if __name__ == "__main__":
    run(train)
