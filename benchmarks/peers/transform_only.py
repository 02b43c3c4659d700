"""The usual recipe around a model that costs nothing: only torchvision's transform is left.

It has an actor for each core, which shares that core with Ray Data's readers.
"""

import os
import tempfile
from typing import Any

import numpy as np
import ray
import typer
from pyarrow.fs import S3FileSystem

from pipeline.cluster import connect


class TransformActor:
    def __init__(self) -> None:
        from torchvision.models.detection.transform import GeneralizedRCNNTransform

        mean, std = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
        self.transform = GeneralizedRCNNTransform(800, 1333, mean, std).eval()

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        import torch

        pixels = np.atleast_3d(row["image"] if "image" in row else row["jpg"])
        batch, _ = self.transform([torch.tensor(pixels).permute(2, 0, 1).expand(3, -1, -1) / 255])
        return {
            "path": row.get("path") or row["__key__"],
            "score": float(batch.tensors[0, 0, 0, 0]),
        }


def main(input: str, unused_output: str) -> None:
    cores = len(os.sched_getaffinity(0))
    bucket = S3FileSystem(endpoint_override=os.environ["AWS_ENDPOINT_URL"], region="us-east-1")
    # Its few rows go to disk, as the delaying proxy cannot pass pyarrow's chunked uploads.
    with connect(), tempfile.TemporaryDirectory() as folder:
        if input.endswith("shards"):
            images = ray.data.read_webdataset(input, filesystem=bucket)
        else:
            images = ray.data.read_images(input, filesystem=bucket, mode="RGB", include_paths=True)
        actors = ray.data.ActorPoolStrategy(size=cores)
        images.map(TransformActor, compute=actors, num_cpus=0.01).write_parquet(folder)


if __name__ == "__main__":
    typer.run(main)
