import ipaddress
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pytest
import ray

from pipeline import UsageError
from pipeline.cluster import connect
from pipeline.loopback import LOOPBACK_ENVIRONMENT, LoopbackCluster
from tests.support.nodes import several_nodes

# Loaded by every Python process below the driver. It stops what it should never see.
SOCKET_AUDIT = """
import os, sys

def audit(event, args):
    if event in ("socket.bind", "socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = args[0]
    else:
        return
    with open(os.environ["SOCKET_LOG"], "a") as log:
        print(os.getpid(), host, file=log)
    if host not in ("127.0.0.1", "::1", "localhost"):
        raise OSError(f"{event} beyond loopback: {host}")

sys.addaudithook(audit)
"""

DRIVER = """
import sys, ray
from pipeline.cluster import connect

with connect(num_cpus=1, jobs=sys.argv[1] == "jobs"):
    print(ray.data.range(3, override_num_blocks=1).map(lambda row: row).count(), flush=True)
    sys.stdin.read()
"""


@contextmanager
def running_driver(tmp_path, kind="bare"):
    """A driver that has finished a Ray Data job, its descendants, and its HOME and TMPDIR."""
    (tmp_path / "sitecustomize.py").write_text(SOCKET_AUDIT)
    with TemporaryDirectory() as home:
        inherited = {
            name: value
            for name, value in os.environ.items()
            if name not in LOOPBACK_ENVIRONMENT and not name.startswith("RAY_")
        }
        own = {"HOME": home, "TMPDIR": home, "SOCKET_LOG": str(tmp_path / "sockets")}
        own["PYTHONPATH"] = os.pathsep.join([str(tmp_path), str(Path(__file__).parents[2])])
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        command = [sys.executable, "-c", DRIVER, kind]
        with subprocess.Popen(command, env=inherited | own, text=True, **pipes) as driver:
            assert driver.stdout.readline() == "3\n", driver.communicate()[1]
            yield driver, psutil.Process(driver.pid).children(recursive=True), Path(home)


def assert_nothing_left(processes, home):
    def left():
        alive = {p.pid for p in psutil.process_iter(["status"]) if p.info["status"] != "zombie"}
        return [process for process in processes if process.pid in alive] + list(home.iterdir())

    deadline = time.monotonic() + 20
    while left() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not left()


def is_loopback(host):
    return host == "localhost" or ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback


@pytest.mark.parametrize("kind", ["bare", pytest.param("jobs", marks=pytest.mark.slow)])
def test_private_ray_stays_on_loopback_and_leaves_no_trace(tmp_path, kind):
    with running_driver(tmp_path, kind) as (driver, processes, home):
        ours = {driver.pid, *(process.pid for process in processes)}
        sockets = [socket for socket in psutil.net_connections() if socket.pid in ours]
        assert driver.communicate() == ("", "")
        assert_nothing_left(processes, home)

    # The kernel's table covers Ray's C++ processes, and the audit covers passing Python sockets.
    assert sum(socket.status == "LISTEN" for socket in sockets) >= 4
    hosts = {end.ip for socket in sockets for end in (socket.laddr, socket.raddr) if end}
    audited = [line.split(" ") for line in (tmp_path / "sockets").read_text().splitlines()]
    assert len({pid for pid, _ in audited}) > 1
    assert [h for h in hosts | {host for _, host in audited} if not is_loopback(h)] == []


def test_killed_driver_leaves_no_process_or_file(tmp_path):
    with running_driver(tmp_path) as (driver, processes, home):
        assert processes and any(home.iterdir())
        driver.send_signal(signal.SIGKILL)
        assert_nothing_left(processes, home)


def test_initialised_ray_is_used_and_left_running(ray_cluster):
    job = ray.get_runtime_context().get_job_id()
    with connect():
        assert ray.get_runtime_context().get_job_id() == job
    assert ray.is_initialized()


def test_ray_address_is_joined_and_the_environment_restored(no_ray):
    before = dict(os.environ)
    with several_nodes(1) as (cluster, [node]), connect():
        where = ray.remote(lambda: ray.get_runtime_context().get_node_id())
        assert ray.get(where.remote()) == node.node_id
        assert ray.get_runtime_context().get_node_id() == cluster.head.node_id
    assert dict(os.environ) == before


def test_dashboard_address_is_explained(no_ray, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "http://127.0.0.1:0")
    with pytest.raises(UsageError, match="ray job submit"), connect():
        pass


@pytest.mark.slow
def test_submitted_job_joins_the_cluster(no_ray):
    script = "import ray; from pipeline.cluster import connect\n"
    script += "with connect(): print('cpus', ray.cluster_resources()['CPU'])"
    submit = [Path(sys.executable).with_name("ray"), "job", "submit", "--", sys.executable, "-c"]
    with LoopbackCluster(jobs=True, num_cpus=7) as cluster:
        job = subprocess.run(
            [*submit, script], env=os.environ | cluster.environment, capture_output=True, text=True
        )
    assert "cpus 7.0" in job.stdout, job.stdout + job.stderr
