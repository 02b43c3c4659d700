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
def connect(**private: Any) -> Iterator[bool]:
    """Be a Ray driver for the length of a `with` block. Yields whether the cluster is private.

    A Ray that the caller has initialised is used as it is. Otherwise RAY_ADDRESS, which
    `ray job submit` sets, names the cluster. With neither, a `LoopbackCluster(**private)` runs.
    """
    if ray.is_initialized():
        yield False
        return
    with ExitStack() as stack:
        stack.enter_context(silenced("ray"))
        address = os.environ.get("RAY_ADDRESS") or "local"
        if is_private := address == "local":
            address = stack.enter_context(LoopbackCluster(**private)).address
            # Under `uv run`, Ray would upload this folder and build an environment per worker.
            stack.enter_context(patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False))
        stack.enter_context(_quiet_ray_data())
        stack.callback(ray.shutdown)
        _join(address)
        yield is_private


def _join(address: str) -> None:
    if "://" in address:
        raise UsageError(
            f"RAY_ADDRESS={address} is for submitting jobs: run this with `ray job submit`, "
            "or on a node of the cluster with RAY_ADDRESS=auto"
        )
    try:
        # Else Ray's core warns on stderr about how Ray Data starts its own actors.
        with patch.dict(os.environ, {"RAY_BACKEND_LOG_LEVEL": "fatal", **os.environ}), _no_stderr():
            ray.init(address=address, configure_logging=False, log_to_driver=False)
    except (ConnectionError, ray.exceptions.AuthenticationError) as error:
        cause = str(error).splitlines()[0]
        raise RunError(f"cannot join the Ray cluster at RAY_ADDRESS={address}: {cause}") from error


@contextmanager
def _quiet_ray_data() -> Iterator[None]:
    from ray.data import DataContext  # imported here, while the first workers start

    settings: dict[str, Any] = {"enable_progress_bars": False, "print_on_execution_start": False}
    with silenced("ray.data"), patch.multiple(DataContext.get_current(), **settings):
        yield


@contextmanager
def silenced(name: str) -> Iterator[None]:
    """Whatever of Ray's matters reaches us as an exception."""
    logger = logging.getLogger(name)
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)


@contextmanager
def _no_stderr() -> Iterator[None]:
    """Ray's core announces a changed log level, past Python's `sys.stderr`."""
    with os.fdopen(os.dup(2), "w") as stderr, open(os.devnull, "w") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
