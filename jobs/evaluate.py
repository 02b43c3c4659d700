#!/usr/bin/env python
"""Score a finished run against labels."""

from typing import Annotated

import typer

import pipeline
from jobs.shell import Json, Results, Split, run, show


def evaluate(
    output: Results,
    dataset: Annotated[
        str, typer.Argument(envvar="RAYRCNN_DATASET", help="Labels in COCO, VOC or YOLO layout.")
    ],
    split: Split = None,
    json: Json = False,
) -> None:
    """Score a finished run against labels, with COCO's metrics."""
    show(pipeline.evaluate(output, dataset, split=split), as_json=json)


if __name__ == "__main__":
    run(evaluate)
