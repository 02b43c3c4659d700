#!/usr/bin/env python
"""Run Faster R-CNN over a folder or bucket of images, and write Parquet tables."""

from typing import Annotated

from typer import Argument, Option

import pipeline
from jobs.shell import Json, run, show


def detect(
    input: Annotated[
        str, Argument(envvar="RAYRCNN_INPUT", help="A folder, prefix, pattern, image or shard.")
    ],
    output: Annotated[
        str, Argument(envvar="RAYRCNN_OUTPUT", help="Where the tables go. Reruns add to them.")
    ],
    weights: Annotated[
        str, Option(help="A torchvision COCO name, a checkpoint, or a training run.")
    ] = "fasterrcnn_resnet50_fpn_v2",
    preset: Annotated[
        str | None, Option(help="The architecture, if the weights do not show it.")
    ] = None,
    labels: Annotated[
        str | None, Option(help="Class names without background: comma-separated, or a file.")
    ] = None,
    precision: Annotated[str, Option(help="auto, fp32, fp16, bf16 or int8.")] = "auto",
    min_size: Annotated[int | None, Option(help="Resize the short side to this...")] = None,
    max_size: Annotated[int | None, Option(help="...unless the long side would pass this.")] = None,
    score_threshold: Annotated[float, Option(help="Keep boxes that score over this.")] = 0.05,
    device: Annotated[str, Option(help="auto, cpu or cuda.")] = "auto",
    max_gpus: Annotated[
        int | None, Option(help="Use up to this many GPUs, asking an autoscaler for them.")
    ] = None,
    manifest: Annotated[
        bool, Option("--manifest", help="INPUT is a list of addresses: text, CSV or Parquet.")
    ] = False,
    retry_failed: Annotated[
        bool, Option("--retry-failed", help="Try the images that failed earlier again.")
    ] = False,
    max_failed: Annotated[
        float, Option(help="Exit 1 if more than this share of the run's images fail.")
    ] = 0.5,
    stall_timeout: Annotated[
        float, Option(help="Fail after this many seconds without a result.")
    ] = 900,
    json: Json = False,
) -> None:
    """Detect objects in every image that OUTPUT does not have yet."""
    options = {name: value for name, value in locals().items() if name != "json"}
    try:
        show(pipeline.detect(**options), as_json=json)
    except pipeline.TooManyFailed as error:
        show(error.summary, as_json=json)
        raise


if __name__ == "__main__":
    run(detect)
