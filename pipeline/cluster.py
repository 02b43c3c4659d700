"""Join the Ray cluster at hand, or start a private one."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import ray
from ray._private import ray_constants

from pipeline.errors import RunError, UsageError
from pipeline.loopback import LoopbackCluster


@contextmanager
def connect(**private: Any) -> Iterator[None]:
    """Be a Ray driver for the length of a `with` block.

    A Ray that the caller has initialised is used as it is. Otherwise RAY_ADDRESS, which
    `ray job submit` sets, names the cluster. With neither, a `LoopbackCluster(**private)` runs.
    """
    if ray.is_initialized():
        yield
        return
    with ExitStack() as stack:
        stack.enter_context(_silenced("ray"))
        address = os.environ.get("RAY_ADDRESS") or "local"
        if address == "local":
            address = stack.enter_context(LoopbackCluster(**private)).address
            # Under `uv run`, Ray would upload this folder and build an environment per worker.
            stack.enter_context(patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False))
        stack.enter_context(_quiet_ray_data())
        stack.callback(ray.shutdown)
        _join(address)
        yield


def _join(address: str) -> None:
    if "://" in address:
        raise UsageError(
            f"RAY_ADDRESS={address} is for submitting jobs: run this with `ray job submit`, "
            "or on a node of the cluster with RAY_ADDRESS=auto"
        )
    try:
        ray.init(address=address, configure_logging=False, log_to_driver=False)
    except (ConnectionError, ray.exceptions.AuthenticationError) as error:
        cause = str(error).splitlines()[0]
        raise RunError(f"cannot join the Ray cluster at RAY_ADDRESS={address}: {cause}") from error


@contextmanager
def _quiet_ray_data() -> Iterator[None]:
    from ray.data import DataContext  # imported here, while the first workers start

    settings = {"enable_progress_bars": False, "print_on_execution_start": False}
    with _silenced("ray.data"), patch.multiple(DataContext.get_current(), **settings):
        yield


@contextmanager
def _silenced(name: str) -> Iterator[None]:
    """Whatever of Ray's matters reaches us as an exception."""
    logger = logging.getLogger(name)
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)
