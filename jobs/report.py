#!/usr/bin/env python
"""Write one page of pictures and plots about a run."""

from typing import Annotated

import typer

import pipeline
from jobs.shell import Json, Results, Split, run, show


def report(
    output: Results,
    file: Annotated[str, typer.Argument(envvar="RAYRCNN_FILE", help="The HTML file to write.")],
    dataset: Annotated[
        str | None, typer.Option(help="Labels: adds accuracy, misses and false alarms.")
    ] = None,
    split: Split = None,
    pictures: Annotated[int, typer.Option(help="How many images the gallery shows.")] = 48,
    json: Json = False,
) -> None:
    """Write one self-contained page of pictures and plots about a run."""
    summary = pipeline.report(output, file, dataset=dataset, split=split, pictures=pictures)
    show(summary, as_json=json)


if __name__ == "__main__":
    run(report)
