#!/usr/bin/env python
"""Write a run's detections in another tool's format."""

from typing import Annotated, Literal

import typer

import pipeline
from jobs.shell import Json, Results, Split, run, show


def export(
    output: Results,
    dest: Annotated[
        str, typer.Argument(envvar="RAYRCNN_DEST", help="A file, or a new folder for yolo.")
    ],
    format: Annotated[
        Literal["coco", "yolo", "csv"] | None,
        typer.Option(help="By default coco for a .json DEST, and csv for a .csv one."),
    ] = None,
    min_score: Annotated[float, typer.Option(help="Leave out boxes that score less.")] = 0.0,
    dataset: Annotated[
        str | None, typer.Option(help="For coco: use this dataset's image and category ids.")
    ] = None,
    split: Split = None,
    images: Annotated[bool, typer.Option(help="For yolo: copy the images too.")] = True,
    json: Json = False,
) -> None:
    """Write a run's detections as COCO results, a YOLO dataset, or CSV."""
    summary = pipeline.export(
        output,
        dest,
        format=format,
        min_score=min_score,
        dataset=dataset,
        split=split,
        images=images,
    )
    show(summary, as_json=json)


if __name__ == "__main__":
    run(export)
