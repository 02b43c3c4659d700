"""Fixtures for every test. Ray and s3fs are imported only by those that need them."""

import os
import uuid
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.s3 import S3_ENVIRONMENT, Bucket, s3_server

# No test may reach a real cluster, bucket or metadata address, whatever the shell has set.
for name in list(os.environ):
    if name.startswith(("AWS_", "FSSPEC_", "RAYRCNN_", "RAY_ADDRESS", "RAY_API_SERVER_ADDRESS")):
        del os.environ[name]
os.environ.update(S3_ENVIRONMENT)


@pytest.fixture(scope="session")
def shared():
    """The folder of real data and weights beside the repository."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "data").is_dir():
        pytest.skip("needs ../shared")
    return folder


@pytest.fixture(scope="session")
def s3_endpoint(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as endpoint:
        yield endpoint


@pytest.fixture
def s3(s3_endpoint):
    """A new, empty bucket on the server that AWS_ENDPOINT_URL names."""
    import s3fs

    fs = s3fs.S3FileSystem(use_listings_cache=False, skip_instance_cache=True)
    name = f"test-{uuid.uuid4().hex[:12]}"
    fs.mkdir(name)
    return Bucket(fs=fs, name=name, endpoint=s3_endpoint)


@pytest.fixture(scope="session")
def _ray_connection():
    with ExitStack() as connection:
        yield connection


@pytest.fixture
def ray_cluster(_ray_connection):
    """This process as the driver of a private two-CPU Ray, which later tests reuse."""
    import ray

    from pipeline.cluster import connect

    if not ray.is_initialized():
        _ray_connection.enter_context(connect(num_cpus=2))


@pytest.fixture
def no_ray(_ray_connection):
    """End the reused Ray, for a test that starts its own in this process."""
    _ray_connection.close()


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """A COCO dataset that the demo's checkpoint has not seen: ten images in train, five in val."""
    from pipeline.scenes import write_scenes

    folder = tmp_path_factory.mktemp("scenes")
    write_scenes(str(folder), {"train": 10, "val": 5}, seed=1)
    return folder
