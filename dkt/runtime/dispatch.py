"""Running one function over many arguments, here or as Dask bags, a few at a time."""

import re
import time
import uuid
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from functools import cached_property, partial
from queue import Empty, SimpleQueue
from typing import Any

import cloudpickle
import dask.bag
from dask.typing import Graph
from distributed import Client, Future, KilledWorker, WorkerPlugin, futures_of, get_worker

from dkt.runtime import guard
from dkt.runtime.threads import in_threads
from dkt.runtime.workers import POLL_SECONDS, client_for, live_workers, standby

TASKS_A_THREAD = 8
FEWEST_TASKS = 64
_FATAL_SHARE = 0.95  # of its memory, at which Dask kills a worker
_LARGE_GRAPHS = {"distributed.admin.large-graph-warning-threshold": "1GB"}  # as of a corpus's text


def dispatch(
    name: str, function: Callable[[Any], Any], arguments: Sequence[Any]
) -> Generator[tuple[int, Any], None, None]:
    """Yield each argument's index and ``function(argument)``, in the order of finishing.

    The result is a `KilledWorker` where Dask gave up on a task because its workers kept dying.
    While a cluster is on standby the work begins in threads, and moves there if it proves long.
    With no cluster at all, it runs in the calling thread.
    """
    done = 0
    if arguments and (ready := standby.get()) and not guard.needs_workers:
        cores, memory = ready.size.workers, ready.size.workers * ready.size.memory
        results = in_threads(function, arguments, cores, ready.repays)
        with guard.running_tasks(int(_FATAL_SHARE * memory)), closing(results):
            for result in results:
                done += 1
                yield result
    if not (rest := arguments[done:]):
        return
    if (client := client_for()) is None:
        yield from enumerate(map(function, rest), done)
        return
    with closing(_on_workers(client, name, function, rest)) as results:
        yield from ((done + index, result) for index, result in results)


def in_order(
    name: str, function: Callable[[Any], Any], arguments: Sequence[Any]
) -> Generator[Any, None, None]:
    """Like `dispatch`, but yield the results alone, in order, and raise a `KilledWorker`."""
    early, turn = {}, 0
    with closing(dispatch(name, function, arguments)) as results:
        for index, result in results:
            if isinstance(result, KilledWorker):
                raise result
            early[index] = result
            while turn in early:
                yield early.pop(turn)
                turn += 1


def _on_workers(
    client: Client, name: str, function: Callable[[Any], Any], arguments: Sequence[Any]
) -> Generator[tuple[int, Any], None, None]:
    """The function, with its codebook or model, reaches each present and later worker once.

    As it is a plugin, tasks have no dependency that would draw them all to one place.
    """
    token = f"dkt-{uuid.uuid4().hex}"
    label = re.sub(r"[\W_]+", "_", name)
    running: dict[Future, int] = {}
    finished: SimpleQueue[Future] = SimpleQueue()
    submitted = wave = 0
    try:
        _send(client, _Function(function), token)
        while running or submitted < len(arguments):
            if submitted < len(arguments) and len(running) <= wave:
                threads = sum(worker["nthreads"] for worker in live_workers(client).values())
                wave = max(FEWEST_TASKS, TASKS_A_THREAD * threads)
                bag = _bag(label, token, arguments[submitted : submitted + wave])
                earliest_first = partial(_priority, submitted)
                with dask.config.set(_LARGE_GRAPHS), dask.annotate(priority=earliest_first):
                    futures = futures_of(client.persist(bag, optimize_graph=False))
                for future in futures:
                    running[future] = submitted + future.key[1]
                    future.add_done_callback(finished.put)
                submitted += bag.npartitions
            try:
                future = finished.get(timeout=5 * POLL_SECONDS)
            except Empty:
                live_workers(client)  # says so if there are none
                continue
            try:
                (result,) = future.result()
            except KilledWorker as death:
                result = death
            future.release()  # or the workers would hold a whole wave's results
            yield running.pop(future), result
    finally:
        if client.status == "running":
            with suppress(OSError, ValueError):
                client.cancel(list(running))
                client.unregister_worker_plugin(token)


def _bag(label: str, token: str, arguments: Sequence[Any]) -> dask.bag.Bag:
    """Return a bag with a partition for each argument, whose tasks the dashboard calls `label`."""
    name = f"{label}-{uuid.uuid4().hex}"
    graph: Graph = {
        (name, i): (partial(_call, token, argument),) for i, argument in enumerate(arguments)
    }
    return dask.bag.Bag(graph, name, len(arguments))


def _priority(first: int, key: tuple[str, int]) -> int:
    return -first - key[1]


def _call(token: str, argument: Any) -> list[Any]:
    plugin = get_worker().plugins[token]
    assert isinstance(plugin, _Function)
    return [plugin.function(argument)]


class _Function(WorkerPlugin):
    """Is unpickled by the first task, since the imports would hold up a worker's event loop."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.pickled = cloudpickle.dumps(function)

    @cached_property
    def function(self) -> Callable[[Any], Any]:
        return cloudpickle.loads(self.pickled)


def _send(client: Client, plugin: WorkerPlugin, name: str) -> None:
    while True:
        try:
            return client.register_plugin(plugin, name=name)
        except OSError:  # a worker has died, and the scheduler is about to notice
            time.sleep(POLL_SECONDS)
            live_workers(client)
