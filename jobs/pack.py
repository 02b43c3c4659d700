#!/usr/bin/env python
"""Turn loose images into tar shards."""

from typing import Annotated

from typer import Argument, Option

import pipeline
from jobs.shell import Json, run, show


def pack(
    input: Annotated[str, Argument(envvar="RAYRCNN_INPUT", help="A folder, prefix or pattern.")],
    dest: Annotated[
        str, Argument(envvar="RAYRCNN_DEST", help="Where the shards go. Reruns add to them.")
    ],
    shard_mb: Annotated[float, Option(help="The size of a shard.")] = 256,
    manifest: Annotated[
        bool, Option("--manifest", help="INPUT is a list of addresses: text, CSV or Parquet.")
    ] = False,
    json: Json = False,
) -> None:
    """Copy loose images into tar shards, which are cheaper to list and to read."""
    show(pipeline.pack(input, dest, shard_mb=shard_mb, manifest=manifest), as_json=json)


if __name__ == "__main__":
    run(pack)
