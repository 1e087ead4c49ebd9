"""Starting, keeping up and stopping workers: locally, in real Slurm jobs, and on a given one."""

import json
import os
import re
import shutil
import signal
import socket
import ssl
import sys
from contextlib import contextmanager

import dask
import psutil
import pytest
from distributed import Client, LocalCluster

from tests.conftest import require
from tests.faults.harness import Run, complete, is_alive, kill, wait_until
from tests.faults.sites import DEPLOY, GridEngine, Slurm, free_ports

exhaustive = pytest.mark.exhaustive

SUM = sum(n**2 for n in range(20))


def units(run):
    result = json.loads(run.stdout)
    assert result["sum"] == SUM
    return result["units"]


def dashboard_port(run):
    return re.search(r"Dashboard: http://127\.0\.0\.1:(\d+)/dkt\?token=", run.stderr)[1]


def listeners(processes):
    connections = [c for process in processes for c in process.net_connections()]
    return {c.laddr for c in connections if c.status == psutil.CONN_LISTEN}


@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=exhaustive)])
def test_local_workers_stay_on_loopback_and_end_with_the_command(root, squares, number):
    with Run([*squares, "--workers", "2"], root, stage="out") as run:
        workers = run.held(2)
        assert {address.ip for address in listeners([run.process, *workers])} == {"127.0.0.1"}
        scheduler = {address.port for address in listeners([run.process])}
        for port in scheduler - {int(dashboard_port(run))}:
            refuses_strangers(port)
        os.killpg(run.process.pid, number)
        run.release()
        run.finish(128 + number)
        wait_until(lambda: not any(map(is_alive, workers)), "the workers' end")
    port = dashboard_port(run)
    assert f"ssh -N -L {port}:127.0.0.1:{port} " in run.stderr
    assert not list(root.rglob(".*"))


def test_ctrl_c_is_quiet_while_the_workers_start(root, squares):
    with Run([*squares, "--workers", "2"], root, stage="out") as run:
        run.until(lambda: len(run.process.children()) > 1, "a worker was started")
        os.killpg(run.process.pid, signal.SIGINT)
        run.finish(130)


def test_work_starts_on_one_node_and_spreads_to_the_next_over_tls(root, squares, slurm):
    require(slurm.has_hosts, "needs network namespaces")
    for host in "login", "node1", "node2":
        (slurm.folder / host / "scratch" / f"{host}.mark").touch()
    blocker = slurm.call("sbatch", "--parsable", "-c2", "--mem=1", "-o/dev/null", "--wrap=sleep 1h")
    awkward = root / "it's a $(touch x); folder"
    command, size = [*squares[:-1], awkward / "out"], {"cores": 2, "processes": 1}
    with slurm.start(command, root, size, stage="out") as run:
        run.held()
        assert run.commits and len(slurm.jobs("PENDING")) == 1
        slurm.call("scancel", blocker.strip())
        worker_command = " ".join(run.held(2)[0].parent().cmdline())
        assert [path.stat().st_mode & 0o077 for path in awkward.glob(".dkt-keys-*")] == [0]
        (scheduler,) = re.findall(r"tls://(10\.77\.0\.1:\d+)", worker_command)
        listening = slurm.call("ss", "-Hltnp").splitlines()
        ours = {line.split()[3] for line in listening if f"pid={run.process.pid}," in line}
        assert ours == {scheduler, f"127.0.0.1:{dashboard_port(run)}"}
        run.release()
        run.finish()
    assert {(unit["host"], unit["address"].rpartition(":")[0]) for unit in units(run)} == {
        ("node1", "tls://10.77.0.11"),
        ("node2", "tls://10.77.0.12"),
    }
    for unit in units(run):
        assert unit["scratch"] == [f"{unit['host']}.mark"]
        assert (unit["threads"], unit["trim"]) == (1, str(256 * 2**20))
        assert 3000 < unit["lifetime"] < 3400
    assert not slurm.jobs()
    assert [path.name for path in awkward.iterdir()] == ["out"]
    assert not (root / "x").exists()


@exhaustive
def test_two_nodes_on_loopback_serve_where_there_are_no_namespaces(root, squares):
    with Slurm.started(str(free_ports(3))) as slurm, slurm.start(squares, root, stage="out") as run:
        workers = run.held(2)
        assert set(map(slurm.node_of, workers)) == {"node1", "node2"}
        assert {address.ip for address in listeners([run.process, *workers])} == {"127.0.0.1"}
        for port in {a.port for a in listeners([run.process])} - {int(dashboard_port(run))}:
            refuses_strangers(port)
        run.release()
        units(run.finish())


@exhaustive
def test_a_login_host_whose_name_stands_for_loopback_is_reached(root, squares, slurm):
    require(slurm.has_hosts, "needs network namespaces")
    usual = (hosts := slurm.folder / "login" / "hosts").read_text()
    hosts.write_text(usual.replace("10.77.0.1 login", "127.0.1.1 login"))
    try:
        assert units(slurm.complete(squares, root, {"jobs": 1}))[0]["host"].startswith("node")
    finally:
        hosts.write_text(usual)


@exhaustive
def test_an_output_that_only_the_login_host_has_is_refused(root, squares, slurm):
    require(slurm.has_hosts, "needs network namespaces")
    run = slurm.complete([*squares[:-1], slurm.scratch / "out"], root, {"jobs": 3}, status=2)
    assert re.search(f"jobs failed.*this node cannot see {slurm.scratch}, ", run.stderr)


@exhaustive
def test_grid_engine_runs_jobs_and_says_why_others_fail(root, squares):
    if not shutil.which("sge_qmaster", path="/usr/sbin"):
        pytest.skip("needs the packages that deploy/local-sge.sh names")
    exported = "-V"  # the tests' hooks are in the environment
    with GridEngine.started() as sge:
        with sge.start(squares, root, {"job-extra-directives": exported}, stage="out") as run:
            run.held(2)
            run.release()
            assert {unit["host"] for unit in units(run.finish())} == {"node1", "node2"}
        for directive, message in [
            ("-i /no/such/file", r"jobs failed.* is Eqw \(error: can't open /no/such/file"),
            ("-h", r"holds every job: job \d+ is hqw \(Job is in hold state"),
        ]:
            options = {"jobs": 3, "job-extra-directives": directive}
            assert re.search(message, sge.complete(squares, root, options, status=2).stderr)
        with sge.start(squares, root, {"resource-spec": "arch=other"}) as run:
            reason = r"Still waiting for 2 of 2 sge jobs.* is qw .*cannot run at host"
            run.until(lambda: re.search(reason, run.stderr), "the wait was explained")
            run.process.terminate()
            run.finish(143)
        wait_until(lambda: not sge.jobs(), "an empty queue")


def refuses_strangers(port):
    context = ssl.create_default_context()
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    with (
        pytest.raises((ssl.SSLError, ConnectionError)),
        context.wrap_socket(socket.create_connection(("127.0.0.1", port))) as connection,
    ):
        connection.recv(1) or connection.sendall(b"x" * 2**24)


@pytest.mark.parametrize("number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=exhaustive)])
def test_no_job_outlives_a_signal(root, squares, slurm, number):
    with slurm.start(squares, root, {"jobs": 3, "cores": 2, "processes": 1}, stage="out") as run:
        run.held()
        run.until(lambda: len(slurm.jobs()) == 3, "all jobs were submitted")
        run.process.send_signal(number)
        run.finish(128 + number)
    assert not slurm.jobs()
    assert not list(root.rglob(".*"))


@exhaustive
def test_a_job_cancelled_in_the_queue_is_replaced(root, squares, slurm):
    slurm.call("scontrol", "update", "PartitionName=debug", "State=DOWN")
    with slurm.start(squares, root, {"jobs": 1}) as run:
        (first,) = run.until(slurm.jobs, "a job was queued")
        slurm.call("scancel", first)
        slurm.call("scontrol", "update", "PartitionName=debug", "State=UP")
        assert first not in {unit["job"] for unit in units(run.finish())}


@exhaustive
def test_an_adaptive_cluster_grows_with_the_work(root, squares, slurm):
    with slurm.start(squares, root, {"jobs": {"minimum": 1, "maximum": 2}}, stage="out") as run:
        run.held(2)
        assert len(slurm.jobs()) == 2
        run.release()
        assert len({unit["job"] for unit in units(run.finish())}) == 2


@exhaustive
def test_a_retired_worker_is_followed_by_a_new_job(root, squares, slurm):
    with slurm.start(squares, root, {"jobs": 1, "lifetime": "20s"}, stage="out") as run:
        run.held()
        first = slurm.jobs()
        run.until(lambda: set(slurm.jobs()) - set(first), "the next job was submitted")
        run.release()
        assert len({unit["job"] for unit in units(run.finish())}) >= 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"queue": "gpu"}, "did not take a job: .*[Ii]nvalid partition"),
        ({"jobs": 3, "walltime": "3-0"}, r"jobs failed.* is PENDING \(PartitionTimeLimit\)"),
        pytest.param(
            {"job-extra-directives": "--hold"},
            r"holds every job: job \d+ is PENDING \(JobHeld",
            marks=exhaustive,
        ),
        pytest.param(
            {"job-script-prologue": "echo no such module; exit 1"},
            "before a worker connected.*log says: no such module.*dkt-logs",
            marks=exhaustive,
        ),
        pytest.param({"interface": "ib7"}, "scheduler cannot start.*ib7", marks=exhaustive),
    ],
)
def test_jobs_that_cannot_run_are_refused(root, squares, slurm, options, message):
    run = slurm.complete(squares, root, options, status=2)
    assert re.search(f"cluster.yaml: .*{message}", run.stderr)
    assert not slurm.jobs()


@exhaustive
def test_the_driver_runs_as_a_job_and_resumes_at_its_time_limit(root, squares, slurm):
    script = DEPLOY / "driver.sbatch"
    command = ["sbatch", "--parsable", script, *squares, "--cluster", slurm.file(jobs=1)]
    with Run(command, root, stage="out", site=slurm) as run:
        job = run.finish().stdout.strip()
        wait_until(lambda: any((run.control / "held").iterdir()), "the stage's start")
        slurm.call("scancel", "--batch", "--signal=USR1", job)
        wait_until(lambda: slurm.call("squeue", "-ho%T") == "PENDING\n", "the job to queue again")
        run.release()
        slurm.call("scontrol", "update", f"JobId={job}", "StartTime=now")
        wait_until(lambda: not slurm.call("squeue", "-h"), "the job's end")
    assert f'"sum": {SUM}' in (root / f"dkt-driver-{job}.log").read_text()
    assert len(set(run.commits)) == 20


@contextmanager
def users_cluster(**options):
    """A cluster that dkt did not start, whose worker has two BLAS threads."""
    options |= {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    threads = {"OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "2"}
    with (
        dask.config.set({"distributed.nanny.pre-spawn-environ": threads}),
        LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster,
        Client(cluster) as client,
    ):
        yield client


def test_a_given_cluster_has_its_threads_limited_for_the_command_alone(root, squares):
    def threads():
        import numpy  # noqa: F401
        from threadpoolctl import threadpool_info

        return max(pool["num_threads"] for pool in threadpool_info())

    with users_cluster() as client:
        before = client.run(threads)
        run = complete([*squares, "--scheduler", client.scheduler.address], root)
        assert {unit["threads"] for unit in units(run)} == {1}
        assert client.run(threads) == before


@exhaustive
def test_a_scheduler_that_is_not_there_is_named(root, squares):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        run = complete([*squares, "--scheduler", address], root, status=2)
    assert f"--scheduler {address}: cannot connect" in run.stderr


@exhaustive
def test_losing_the_scheduler_ends_the_command(root, squares):
    file = root.parent / "scheduler.json"
    where = ["--host", "127.0.0.1", "--port", "0", "--dashboard-address", "127.0.0.1:0"]
    scheduler = [sys.executable, "-m", "dask", "scheduler", *where, "--scheduler-file", file]
    with Run(scheduler, root) as server:
        server.until(file.exists, "the scheduler started")
        with Run([*squares, "--scheduler", file], root) as run:
            run.until(lambda: "Waiting for a worker" in run.stderr, "the command waited")
            kill([server.process])
            assert "connection to the scheduler was lost" in run.finish(2).stderr
