"""A throwaway Ray cluster that listens on loopback only, contacts nothing and leaves nothing.

`ray.init()` cannot be told to leave out its dashboard process, which queries the cloud metadata
addresses even when switched off, so this module starts the nodes itself.
"""

import os
import secrets
import shlex
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self
from unittest.mock import patch

import psutil
from ray._private import ray_constants, services, utils
from ray._private.authentication_test_utils import reset_auth_token_state
from ray._private.node import Node
from ray._private.parameter import RayParams

_HOST = "127.0.0.1"
_NOWHERE = f"http://{_HOST}:0"  # nothing can listen on port 0

LOOPBACK_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # else Ray swaps 127.0.0.1 for the LAN address
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": _NOWHERE,  # a head posts one report even with statistics off
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}

# With no dashboard, nobody reads what these collect.
_NO_TELEMETRY = {
    "enable_metrics_collection": False,
    "enable_core_worker_ray_event_to_aggregator": False,
    "enable_ray_event": False,
    "task_events_report_interval_ms": 0,
}
_PYTHON = [sys.executable, "-I", "-S", "-c"]
_AWAIT_PARENT = "import sys; sys.stdin.read()"  # a pipe from the parent ends when the parent does


class LoopbackCluster:
    """Ray nodes on this machine, for the length of a `with` block. It connects no driver.

    `head` are `RayParams` of the first node, such as `num_cpus`. `jobs=True` adds the dashboard,
    which `ray job submit` talks to and which takes two more seconds to start.
    """

    def __init__(self, *, jobs: bool = False, **head: Any) -> None:
        self._jobs, self._head_options = jobs, head
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as self._cleanup:
            self._folder = self._cleanup.enter_context(_self_removing_folder())
            self._settings = {
                **LOOPBACK_ENVIRONMENT,
                "RAY_API_SERVER_ADDRESS": _NOWHERE,
                # Other users of this machine can reach loopback too.
                "RAY_AUTH_MODE": "token",
                "RAY_AUTH_TOKEN": secrets.token_hex(32),
            }
            self._cleanup.callback(reset_auth_token_state)
            self._cleanup.enter_context(_environment(self._settings))
            self._cleanup.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
            reset_auth_token_state()
            self.head = self._start(
                head=True,
                no_monitor=True,
                session_name="session",  # short, as a socket's path has about 100 characters
                _system_config={
                    "enable_worker_prestart": True,
                    "enable_pipe_based_agent_to_parent_health_check": True,
                    **({} if self._jobs else _NO_TELEMETRY),
                },
                **self._head_options,
            )
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @property
    def address(self) -> str:
        return self.head.gcs_address

    @property
    def environment(self) -> dict[str, str]:
        """What another process needs to join, or to `ray job submit` here."""
        dashboard = f"http://{self.head.webui_url}" if self._jobs else _NOWHERE
        return {**self._settings, "RAY_ADDRESS": self.address, "RAY_API_SERVER_ADDRESS": dashboard}

    def add_node(self, **options: Any) -> Node:
        return self._start(head=False, gcs_address=self.address, **options)

    @staticmethod
    def kill_node(node: Node) -> None:
        """End a node and its workers at once, as a power cut would."""
        workers = []
        for infos in node.all_processes.values():
            with suppress(psutil.NoSuchProcess):
                workers += psutil.Process(infos[0].process.pid).children(recursive=True)
        node.kill_all_processes(check_alive=False, allow_graceful=False, wait=True)
        for worker in workers:
            with suppress(psutil.NoSuchProcess):
                worker.kill()

    def _start(self, *, head: bool, **options: Any) -> Node:
        params = RayParams(
            node_ip_address=_HOST,
            temp_dir=str(self._folder),
            include_dashboard=self._jobs,
            include_log_monitor=self._jobs,  # type: ignore[arg-type]
            runtime_env_agent_port=free_port(),  # or the node waits until the agent has picked one
            **options,
        )
        kind = _JobsNode if self._jobs else _BareNode
        node = kind(params, head=head, shutdown_at_exit=False)  # dies with this process
        self._cleanup.callback(self.kill_node, node)
        return node


class _BareNode(Node):
    """A node without the dashboard and its agent, which are most of Ray's start-up time."""

    def start_api_server(self, **_: Any) -> None:
        pass

    def start_raylet(self, *args: Any, **options: Any) -> None:
        start = services.start_ray_process

        def start_without_agent(command: list[str], *args: Any, **options: Any) -> Any:
            return start(_bare_raylet_command(command), *args, **options)

        with (
            patch.object(services, "start_ray_process", start_without_agent),
            patch.object(utils, "get_dashboard_dependency_error", lambda: None),  # imports them all
        ):
            super().start_raylet(*args, **options)


def _bare_raylet_command(command: list[str]) -> list[str]:
    flags = dict(flag.split("=", 1) for flag in command if "=" in flag)
    # Left to itself, the other agent outlives a killed raylet by minutes.
    guard = f"import subprocess, sys; agent = subprocess.Popen(sys.argv[1:]); {_AWAIT_PARENT}"
    guard = shlex.join([*_PYTHON, f"{guard}; agent.kill()"])
    return [
        *command,  # the last of a repeated flag counts
        f"--runtime_env_agent_command={guard} {flags['--runtime_env_agent_command']}",
        f"--dashboard_agent_command={shlex.join([*_PYTHON, _AWAIT_PARENT])}",  # it insists on one
        "--dashboard_agent_listen_port=-1",
        "--metrics-agent-port=-1",
        "--metrics_export_port=-1",
    ]


class _JobsNode(Node):
    """A node whose dashboard finds a cluster config in its HOME, and so asks no cloud for one."""

    def start_api_server(self, **options: Any) -> None:
        home = self.get_temp_dir_path()
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        with _environment({"HOME": home, "TMPDIR": home}):
            super().start_api_server(**options)
        os.environ["RAY_API_SERVER_ADDRESS"] = f"http://{self.webui_url}"


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((_HOST, 0))
        return probe.getsockname()[1]


@contextmanager
def _environment(settings: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextmanager
def _self_removing_folder() -> Iterator[Path]:
    """A temporary folder that also goes when this process is killed."""
    with tempfile.TemporaryDirectory(
        prefix="rayrcnn-", dir=os.environ.get("RAY_TMPDIR"), ignore_cleanup_errors=True
    ) as folder:
        # The pause lets Ray's workers finish dying.
        remove = "import shutil, time; time.sleep(2); shutil.rmtree(sys.argv[1], True)"
        with subprocess.Popen(
            [*_PYTHON, f"{_AWAIT_PARENT}; {remove}", folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        ) as janitor:
            try:
                yield Path(folder)
            finally:
                janitor.kill()
