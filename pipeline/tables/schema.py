"""What an OUTPUT folder holds: two tables, the model that filled them, and a record of each run."""

import hashlib
import json
import re
from typing import Any

import pyarrow as pa

FORMAT = "1"

IMAGES = pa.schema(
    {
        "image": pa.string(),
        "version": pa.string(),
        "status": pa.string(),
        "error": pa.string(),
        "width": pa.int32(),
        "height": pa.int32(),
        "num_detections": pa.int32(),
        "shard": pa.string(),  # null for a loose file
        "shard_rows": pa.int64(),  # on a shard's last row only: how many rows complete it
    }
)
DETECTIONS = pa.schema(
    {
        "image": pa.string(),
        **dict.fromkeys(("x1", "y1", "x2", "y2", "score"), pa.float32()),
        "label_id": pa.int32(),
        "label": pa.string(),
    }
)
SCHEMAS = {"images": IMAGES, "detections": DETECTIONS}

# A part is one file of the same name in each table. Files named otherwise are not ours.
PART = re.compile(r"part-\d{8}T\d{6}-[0-9a-f]{12}\.parquet")

# Bookkeeping. Query engines pass over folders that start with an underscore.
STATE = "_rayrcnn"
RUNS = f"{STATE}/runs"


def fingerprint(model: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(model, sort_keys=True).encode()).hexdigest()[:16]


def file_metadata(model: dict[str, Any]) -> dict[str, str]:
    return {
        "rayrcnn.format": FORMAT,
        "rayrcnn.fingerprint": fingerprint(model),
        "rayrcnn.model": json.dumps(model),
    }
