import threading
import time
from contextlib import ExitStack

import pytest
from distributed import Client

from dkt.runtime.dispatch import dispatch, in_order
from dkt.runtime.threads import in_threads
from dkt.runtime.workers import (
    HEARTBEAT_SECONDS,
    Resources,
    Standby,
    current_client,
    local_cluster,
    standby,
)
from tests.faults.harness import wait_until


def test_tasks_run_side_by_side():
    both = threading.Barrier(2, timeout=60)
    results = in_threads(lambda n: (both.wait(), n * n)[1], range(6), 2, lambda *_: False)
    assert dict(results) == {n: n * n for n in range(6)}


def test_an_error_stops_the_other_tasks():
    def work(number):
        if number:
            raise KeyError(number)
        while True:
            time.sleep(0.01)

    before = set(threading.enumerate())
    with pytest.raises(KeyError):
        list(in_threads(work, range(9), 2, lambda *_: False))
    assert not any(thread.name.endswith("(work)") for thread in set(threading.enumerate()) - before)


@pytest.mark.parametrize(
    ("workers", "here", "processor", "wanted"),
    [(2, 15, 15, False), (2, 25, 25, True), (2, 50, 100, False), (2, 70, 140, True)],
)
def test_workers_start_for_work_that_is_long_or_that_they_shorten(workers, here, processor, wanted):
    assert Standby(Resources(workers, 1, 0), print).repays(here, processor) == wanted


def test_long_work_moves_to_workers_and_each_task_runs_once(two_workers, monkeypatch):
    monkeypatch.setattr(Standby, "repays", lambda *_: True)
    with ExitStack() as stack:
        ready = Standby(Resources(2, 1, 2**32), lambda: stack.enter_context(Client(two_workers)))
        stack.callback(standby.reset, standby.set(ready))
        results = sorted(
            dispatch("where", lambda n: (n, threading.current_thread().name), range(9))
        )
        assert current_client() and not standby.get()
    assert [(index, n) for index, (n, _) in results] == [(n, n) for n in range(9)]
    assert ["Dask" in name for _, (_, name) in results] == [False] * 3 + [True] * 6


def test_a_local_clusters_workers_beat_slowly_and_take_tasks_in_order():
    def interval(dask_worker):
        return dask_worker.periodic_callbacks["heartbeat"].callback_time

    with local_cluster(1) as client:
        wait_until(lambda: [*client.run(interval).values()] == [1000 * HEARTBEAT_SECONDS], "a beat")
        begun = list(in_order("when", lambda _: time.monotonic(), range(70)))
    assert begun == sorted(begun)
