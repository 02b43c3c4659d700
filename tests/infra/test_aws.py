import json
from fnmatch import fnmatchcase
from pathlib import Path

import botocore.session
import pytest
import yaml
from aiobotocore.client import AioBaseClient
from botocore.validate import validate_parameters
from ray.autoscaler._private.util import prepare_config, validate_config

import pipeline
from model import PRESETS, initial_checkpoint
from pipeline import storage
from pipeline.scenes import write_scenes

AWS = Path(__file__).resolve().parents[2] / "infra/aws"
ACTION_OF = {
    "ListObjectsV2": "ListBucket",
    "HeadBucket": "ListBucket",
    "HeadObject": "GetObject",
    "CreateMultipartUpload": "PutObject",
    "UploadPart": "PutObject",
    "CompleteMultipartUpload": "PutObject",
}


@pytest.fixture
def cluster():
    """As `ray up` sees it, with Ray's defaults filled in."""
    return prepare_config(yaml.safe_load((AWS / "cluster.yaml").read_text()))


def test_the_cluster_file_fits_rays_schema_and_ec2s(cluster):
    validate_config(cluster)
    launch = botocore.session.Session().get_service_model("ec2").operation_model("RunInstances")
    for kind in cluster["available_node_types"].values():
        validate_parameters(
            kind["node_config"] | {"MinCount": 1, "MaxCount": 1}, launch.input_shape
        )


def test_rays_defaults_install_nothing_and_open_nothing(cluster):
    assert cluster["head_setup_commands"] == cluster["worker_setup_commands"] == []
    assert "--dashboard-host=127.0.0.1" in cluster["head_start_ray_commands"][-1]
    assert cluster["auth_mode"] == "token"


def test_the_policy_allows_what_a_run_does_and_no_more(s3, monkeypatch):
    results = f"{s3.name}-results"
    s3.fs.mkdir(results)
    policy = (AWS / "s3-policy.json").read_text()
    policy = json.loads(policy.replace("my-photos", s3.name).replace("my-results", results))
    granted = {
        (action.removeprefix("s3:"), resource.removeprefix("arn:aws:s3:::"))
        for statement in policy["Statement"]
        for action in statement["Action"]
        for resource in statement["Resource"]
    }
    write_scenes(s3.url, {"val": 2})
    checkpoint = initial_checkpoint(PRESETS["fasterrcnn_tiny"], ["thing"], [1], source="random")
    requests, send = set(), AioBaseClient._make_api_call

    async def noting(self, operation, arguments):
        place = "/".join(arguments[part] for part in ("Bucket", "Key") if part in arguments)
        requests.add((ACTION_OF.get(operation, operation), place))
        if operation == "UploadPart":
            raise PermissionError("an upload that fails halfway")
        return await send(self, operation, arguments)

    monkeypatch.setattr(AioBaseClient, "_make_api_call", noting)
    run, tables = (f"s3://{results}/rayrcnn/{name}" for name in ("model", "tables"))
    storage.write(f"{run}/best.safetensors", checkpoint.to_bytes())
    counts = [pipeline.detect(f"{s3.url}/images", tables, weights=run).processed for _ in "12"]
    assert counts == [2, 0]
    with pytest.raises(pipeline.UsageError):
        storage.write(f"{run}/large", bytes(100 << 20))

    def covering(action, place):
        return {grant for grant in granted if grant[0] == action and fnmatchcase(place, grant[1])}

    assert [request for request in requests if not covering(*request)] == []
    assert set().union(*(covering(*request) for request in requests)) == granted
