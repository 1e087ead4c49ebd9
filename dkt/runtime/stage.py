"""The stage runner, through which long computations resume, retry and report."""

import itertools
import logging
from collections import Counter
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from distributed import KilledWorker

from dkt.core.errors import InputError, LeftOut, collecting_left_out, record_left_out
from dkt.core.keys import code_version, fingerprint
from dkt.io.late import arrives
from dkt.io.output import locked
from dkt.io.paths import is_url
from dkt.runtime.checkpoint import Arrays, Part, Parts, read_part, require_part, write_part
from dkt.runtime.dispatch import dispatch
from dkt.runtime.isolation import MOST_CRASHES, find_crashes
from dkt.runtime.progress import Progress
from dkt.runtime.workers import WorkerLost, cluster_resources

logger = logging.getLogger(__name__)

Work = Callable[[Any], Mapping[str, Any]]

UNIT_ATTEMPTS = 3  # each stands for several deaths, since Dask retries a task itself
STEP_ATTEMPTS = 10
_CRASHES = "crashes its worker"


@dataclass(frozen=True)
class Unit:
    """One task's share of a stage.

    Attributes
    ----------
    name
        What messages call the unit.
    items
        What the work is given. Progress counts them, and messages show ``str(item)``.
    identity
        All that the result depends on besides the stage's settings; see `fingerprint`.
    files
        Files that the work writes itself. The unit is redone if one is later missing or changed.
    count
        What progress counts in place of the items.
    """

    name: str
    items: Sequence[Any]
    identity: object
    files: Sequence[Path] = ()
    count: int = 0


@dataclass(frozen=True)
class _Job:
    """A unit on its way to the part at `path`, less the items at the indices `crashes`.

    `late` are inputs that a worker has missed, though this host has them.
    """

    unit: Unit
    path: Path
    crashes: Sequence[int] = ()
    late: Sequence[str] = ()

    @property
    def crashed(self) -> list[str]:
        return [str(self.unit.items[index]) for index in self.crashes]

    def without(self, crashed: set[str]) -> "_Job":
        """Leave out the items that crashed in an earlier round, rather than lose more workers."""
        items = enumerate(self.unit.items if crashed else ())
        return replace(self, crashes=[index for index, item in items if str(item) in crashed])


class Stage:
    """A resumable computation that keeps its finished parts in a folder of its own.

    Parameters
    ----------
    name
        What progress, plans and the dashboard call the stage.
    folder
        Where the parts go. Workers must see it. It is locked while the stage is open.
    settings
        All that every result depends on; never where or in how many tasks it is computed. The
        version of dkt's code is added.
    noun
        What progress counts.
    total
        How many of those the stage's steps will count. `map` adds its own items.
    """

    def __init__(
        self, name: str, folder: Path, settings: object, *, noun: str = "images", total: int = 0
    ) -> None:
        self.name = name
        self.folder = Path(folder).absolute()
        self.fingerprint = fingerprint(code_version(), settings)
        self._progress = Progress(name, noun, total)
        self._exits = ExitStack()
        self._crashed: set[str] = set()

    def __enter__(self) -> Self:
        self._exits.callback(self._remove_empty_folder)
        self._exits.enter_context(locked(self.folder / ".lock", self.folder))
        return self

    def __exit__(self, *failure: Any) -> None:
        with suppress(OSError):
            self._progress.close(finished=failure[0] is None)
        self._exits.__exit__(*failure)

    def map(
        self,
        work: Work,
        units: Sequence[Unit],
        *,
        tally: Callable[[Arrays], Mapping[str, float]] | None = None,
    ) -> Parts:
        """Run ``work(unit.items)`` on the workers, for each unit that has no sound part yet.

        `work` returns named arrays (no objects) and may run twice. Bind large constants into it
        with `functools.partial`: it reaches each worker once. It must accept any list of a unit's
        items, because items that crash a worker are found by trying them alone, and then left out.

        `tally` turns a part into counts, such as boxes found, whose sums progress shows.

        The pictures that `work` leaves out are counted here, in this run and in later ones. A unit
        is redone once a file that the system did not deliver can be read.
        """
        totals: Counter[str] = Counter()

        def count(job: _Job, part: Part, *, reused: bool) -> None:
            record_left_out(part.left_out)
            self._crashed.update(each.name for each in part.left_out if each.reason == _CRASHES)
            if tally:
                totals.update(tally(part.arrays))
                self._progress.figures.update({key: float(n) for key, n in totals.items()})
            self._progress.advance(job.unit.count or len(job.unit.items), reused=reused)

        jobs = [_Job(unit, self._path(unit.identity)) for unit in units]
        items = sum(unit.count or len(unit.items) for unit in units)
        self._progress.total = max(self._progress.total, self._progress.done + items)
        pending = []
        for job in jobs:
            if part := _reusable(job.path, job.unit.files):
                count(job, part, reused=True)
            else:
                pending.append(job.without(self._crashed))
        while pending:
            with closing(self._run(work, pending)) as finished:
                pending = []
                for job in finished:
                    part = require_part(job.path)
                    if not job.late and (late := part.readable):
                        job.path.unlink()
                        pending.append(replace(job, late=late))
                    else:
                        count(job, part, reused=False)
        return Parts([job.path for job in jobs])

    def step(
        self,
        identity: object,
        compute: Callable[[], Mapping[str, Any]],
        *,
        count: int = 1,
        files: Sequence[Path] = (),
    ) -> Arrays:
        """Return the arrays of one sequential step, calling `compute` here unless they are saved.

        `compute` may submit tasks, and is called again if it loses a worker. `count` is the step's
        share of the stage's total, and `files` are as for a `Unit`.
        """
        path = self._path(identity)
        if (arrays := self.saved(identity, files=files)) is not None:
            self._progress.advance(count, reused=True)
            return arrays
        for attempt in itertools.count(1):
            try:
                with collecting_left_out() as left_out:
                    write_part(path, compute(), files, left_out)
            except (WorkerLost, KilledWorker):
                logger.warning("%s: a worker was lost, so this round starts again.", self.name)
                # On a large cluster, every worker may reach its time limit during the same round.
                if attempt >= STEP_ATTEMPTS + cluster_resources().workers:
                    break
            else:
                record_left_out(left_out)
                self._progress.advance(count)
                return Parts([path])[0]
        raise self._workers_keep_dying("one round")

    def saved(self, identity: object, *, files: Sequence[Path] = ()) -> Arrays | None:
        """Return the arrays of a finished step; None if it is undone, dropped or damaged."""
        if (part := _reusable(self._path(identity), files)) is None:
            return None
        record_left_out(part.left_out)
        return part.arrays

    def expect(self, total: int) -> None:
        """Change how many the stage's steps will count."""
        self._progress.total = total

    def skip(self, count: int) -> None:
        """Count the steps that a saved checkpoint makes needless as done."""
        self._progress.advance(count, reused=True)

    def drop(self, identity: object) -> None:
        """Delete a step's checkpoint, once later ones have replaced it."""
        self._path(identity).unlink(missing_ok=True)

    def clear(self) -> None:
        """Delete every part in the folder, once the stage's result is safely stored elsewhere."""
        for path in [*self.folder.glob("*.part"), *self.folder.glob("*.partial")]:
            path.unlink(missing_ok=True)

    def report(self, **figures: float) -> None:
        """Show `figures` beside the progress. With an ``epoch``, the dashboard plots the others."""
        self._progress.figures.update({key: float(value) for key, value in figures.items()})
        self._progress.publish()

    def _path(self, identity: object) -> Path:
        return self.folder / f"{fingerprint(self.fingerprint, identity)}.part"

    def _remove_empty_folder(self) -> None:
        with suppress(OSError):
            self.folder.rmdir()

    def _run(self, work: Work, jobs: list[_Job]) -> Generator[_Job, None, None]:
        """Commit `jobs`, and yield each as it finishes."""
        for attempt in range(UNIT_ATTEMPTS):
            if attempt:
                jobs = self._isolate(work, jobs)
            suspects = []
            with closing(dispatch(self.name, partial(_commit, work), jobs)) as results:
                for index, result in results:
                    if isinstance(result, KilledWorker):
                        suspects.append(jobs[index])
                    else:
                        yield jobs[index]
            if not (jobs := suspects):
                return
        raise self._workers_keep_dying(jobs[0].unit.name)

    def _isolate(self, work: Work, jobs: list[_Job]) -> list[_Job]:
        """Return `jobs` with the items that crash marked."""
        logger.warning("%s: workers died, so the items they had are tried one by one.", self.name)
        find = partial(find_crashes, work, cluster_resources().memory)
        found = dict(dispatch(f"isolate {self.name}", find, [j.unit.items for j in jobs]))
        jobs = [
            job if isinstance(found[i], KilledWorker) else replace(job, crashes=found[i])
            for i, job in enumerate(jobs)
        ]
        for job in jobs:
            if len(job.crashes) > MOST_CRASHES:
                raise self._workers_keep_dying(f"{job.crashed[0]} and {MOST_CRASHES} more items")
        return jobs

    def _workers_keep_dying(self, where: str) -> InputError:
        return InputError(
            f"{self.name}: workers keep dying on {where}. They may lack memory or time: see their "
            "logs, give them more, and run the command again; finished work is kept."
        )


def _reusable(path: Path, files: Sequence[Path]) -> Part | None:
    """Return a sound part, unless it lacks a picture which can now be read."""
    part = read_part(path, files)
    return None if part is None or part.readable else part


def _commit(work: Work, job: _Job) -> None:
    """Do a job and write its part, unless a worker that died before reporting already has."""
    unit = job.unit
    if job.late:
        all(arrives(Path(file)) for file in job.late if not is_url(file))
    elif _reusable(job.path, unit.files):
        return
    items = unit.items
    if job.crashes:
        items = [item for index, item in enumerate(items) if index not in job.crashes]
    try:
        with collecting_left_out() as left_out:
            arrays = work(items)
    except Exception as error:
        if job.crashes and not items:
            raise InputError(
                f"{', '.join(job.crashed)} crashes its worker. Remove it from the input, or give "
                "the workers more memory, and run the command again."
            ) from error
        raise
    crashed = [LeftOut(name, _CRASHES, f"{name}, which {_CRASHES}.") for name in job.crashed]
    write_part(job.path, arrays, unit.files, [*left_out, *crashed])
