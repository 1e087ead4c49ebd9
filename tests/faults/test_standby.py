"""A command that names no place works in threads, and starts workers only when it needs them."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import pytest

from tests.faults.harness import Run, complete, is_alive, wait_until

COMMAND = [sys.executable, Path(__file__), "--out", "out"]


def work(items):
    from distributed import get_worker

    (name,) = items or ["nothing"]
    if name == "crash":
        signal.raise_signal(signal.SIGKILL)
    if name == "hold":
        Path("holding").touch()
        while not Path("go").exists():
            time.sleep(0.01)
    try:
        return {"done": [name, get_worker().address]}
    except ValueError:
        return {"done": [name, "here"]}


def main():
    from types import SimpleNamespace

    from dkt.cli import app
    from dkt.cli.options import Out, placed

    def run(names, out):
        from dkt.runtime.stage import Stage, Unit

        with Stage("work", out, None) as stage:
            parts = stage.map(work, [Unit(name, [name], name) for name in names])
            return json.dumps(dict(part["done"].tolist() for part in parts))

    @app.app.command("try")
    @placed
    def command(names: list[str], out: Out, placement):
        placement.run(
            SimpleNamespace(out=out, plan=lambda _: [], run=lambda: run(names, out)), print
        )

    sys.argv.insert(1, "try")
    app.run()


def test_ctrl_c_is_quiet_and_the_next_run_resumes_without_workers(root):
    with Run([*COMMAND, "a", "hold"], root) as first:
        first.until(lambda: first.commits and (root / "holding").exists(), "a task began")
        (child,) = first.process.children(recursive=True)
        assert not child.net_connections()
        os.killpg(first.process.pid, signal.SIGINT)
        first.finish(130)
    assert not is_alive(child) and not list(root.rglob(".*"))
    (root / "go").touch()
    second = complete([*COMMAND, "a", "hold"], root)
    assert json.loads(second.stdout) == {"a": "here", "hold": "here"}
    assert len(second.commits) == 1 and "Dashboard" not in second.stderr


@pytest.mark.parametrize(("number", "status"), [(signal.SIGKILL, -9), (signal.SIGTERM, 143)])
def test_the_work_ends_with_the_command(root, number, status):
    with Run([*COMMAND, "hold"], root) as run:
        run.until((root / "holding").exists, "a task began")
        (child,) = run.process.children()
        run.process.send_signal(number)
        run.finish(status)
        wait_until(lambda: not is_alive(child), "the child's end")


def test_an_item_that_crashes_is_found_on_workers_and_left_out(root):
    run = complete([*COMMAND, "a", "crash"], root)
    assert json.loads(run.stdout).keys() == {"a", "nothing"}
    assert "Left out crash, which crashes its worker" in run.stderr


if __name__ == "__main__":
    main()
