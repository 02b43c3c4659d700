"""The usual recipe: torchvision's model in a Ray Data actor, `read_images` and `write_parquet`.

It is given its best settings for a CPU: every core, and batches of one, which need no padding.
"""

import os
from pathlib import Path
from typing import Any

import ray
import torch
import typer

from pipeline.cluster import connect


class TorchvisionActor:
    def __init__(self, weights: Path, preset: str) -> None:
        from torchvision.models import get_model

        torch.set_num_threads(len(os.sched_getaffinity(0)))
        state = torch.load(weights)
        classes = len(state["roi_heads.box_predictor.cls_score.bias"])
        self.model = get_model(preset, weights_backbone=None, num_classes=classes).eval()
        self.model.load_state_dict(state)

    @torch.inference_mode()
    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        (found,) = self.model([torch.tensor(row["image"]).permute(2, 0, 1) / 255])
        return {"path": row["path"], **{key: value.tolist() for key, value in found.items()}}


def main(photos: Path, output: Path, weights: Path, preset: str) -> None:
    with connect():
        ray.data.read_images(str(photos), mode="RGB", include_paths=True).map(
            TorchvisionActor,
            fn_constructor_args=(weights, preset),
            compute=ray.data.ActorPoolStrategy(size=1),
            num_cpus=1,
        ).write_parquet(str(output))


if __name__ == "__main__":
    typer.run(main)
