"""A deployment in miniature: two Ray nodes and an S3 server on loopback, and jobs sent to them.

    python -m infra.local_cluster

Trains on painted scenes, detects with the result, and detects again. Exits 1 unless all is right.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import pipeline
from pipeline import storage
from pipeline.loopback import LoopbackCluster
from pipeline.scenes import write_scenes
from tests.support.s3 import S3_ENVIRONMENT, s3_server

ROOT = Path(__file__).resolve().parents[1]
SCENES, MODEL, TABLES = "s3://photos/scenes", "s3://results/model", "s3://results/tables"
SPLITS = {"train": 160, "val": 24}
NODE = {"num_cpus": 1, "object_store_memory": 300 << 20}
TRAINING = "--preset fasterrcnn_tiny --init random --epochs 2 --batch-size 4 --workers 2"


def main() -> None:
    os.chdir(ROOT)  # as in the container image, where a bare `ray job submit` finds jobs/
    for name in list(os.environ):
        if name.startswith(("AWS_", "FSSPEC_", "RAYRCNN_")):  # so that no real bucket is reached
            del os.environ[name]
    os.environ.update(
        S3_ENVIRONMENT,
        PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        RAYRCNN_INPUT=f"{SCENES}/images/val",
        RAYRCNN_OUTPUT=TABLES,
        RAYRCNN_WEIGHTS=MODEL,
        RAYRCNN_DEVICE="cpu",
        RAYRCNN_JSON="1",
    )
    with (
        tempfile.TemporaryDirectory() as folder,
        s3_server(Path(folder)) as endpoint,
        LoopbackCluster(jobs=True, **NODE) as cluster,
    ):
        cluster.add_node(**NODE)
        print(f"S3 is at {endpoint}, and Ray at {cluster.address}")
        for bucket in ("photos", "results"):
            storage.filesystem(SCENES)[0].mkdir(bucket)
        write_scenes(SCENES, SPLITS)

        train = f"--working-dir . -- python jobs/train.py {SCENES} {MODEL} {TRAINING}"
        trained, log = submit(cluster, train)
        expect("both nodes trained", "workers: 2 of 2" in log)
        first, _ = submit(cluster, "jobs/detect_bucket.py")
        expect("every image was processed", first["processed"] == SPLITS["val"])
        ap50 = pipeline.evaluate(TABLES, SCENES, split="val").ap50
        expect(
            "the tables score as validation did", ap50 > 0 and abs(ap50 - trained["ap50"]) < 0.02
        )
        again, _ = submit(cluster, "jobs/detect_bucket.py")
        expect("a rerun did nothing", (again["processed"], again["skipped"]) == (0, SPLITS["val"]))


def submit(cluster: LoopbackCluster, arguments: str) -> tuple[dict[str, Any], str]:
    """Run a job to its end, and return its summary and its log."""
    print(f"$ ray job submit {arguments}", flush=True)
    start = time.monotonic()
    job = subprocess.run(
        ["ray", "job", "submit", *arguments.split()],
        env=os.environ | cluster.environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )
    if job.returncode:
        sys.exit(job.stdout)
    secrets = (cluster.environment["RAY_AUTH_TOKEN"], S3_ENVIRONMENT["AWS_SECRET_ACCESS_KEY"])
    expect("its log holds no secret", not any(secret in job.stdout for secret in secrets))
    summary = next(line for line in reversed(job.stdout.splitlines()) if line.startswith("{"))
    print(f"  {summary} after {time.monotonic() - start:.0f} s")
    return json.loads(summary), job.stdout


def expect(claim: str, holds: bool) -> None:
    if not holds:
        sys.exit(f"  not true: {claim}")
    print(f"  ok: {claim}", flush=True)


if __name__ == "__main__":
    main()
