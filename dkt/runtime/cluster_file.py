"""Cluster files, and the job scripts that they lead to. The format is dask-jobqueue's own."""

import inspect
import re
import shlex
import signal
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import dask.config
import yaml
from dask.utils import parse_bytes, parse_timedelta

from dkt.core.errors import InputError
from dkt.core.text import choices
from dkt.io.tables import read_text
from dkt.runtime.workers import Resources, memory_bytes

if TYPE_CHECKING:
    from dask_jobqueue.core import Job

KINDS = {kind.lower(): kind for kind in ("SLURM", "PBS", "SGE", "LSF", "HTCondor", "Moab", "OAR")}

MOST_JOBS = 10_000
LOG_FOLDER = "dkt-logs"
PRELOAD = "dkt_nanny.py"  # a script beside a job's Dask settings

_OWN_OPTIONS = {"jobs", "lifetime", "scheduler_options", "shared_temp_directory"}
_SET_BY_DKT = {"scheduler", "config_name", "security", "protocol", "nanny"}
_LISTS = ("job_script_prologue", "worker_extra_args", "job_extra_directives", "job_directives_skip")


@dataclass(frozen=True)
class ClusterFile:
    """What a cluster file asks for.

    Attributes
    ----------
    kind
        A key of `KINDS`.
    jobs
        The fewest and the most jobs.
    lifetime
        Seconds after which a worker retires, if its job has a time limit.
    options, scheduler_options
        Arguments of dask-jobqueue's job class and of Dask's scheduler.
    shared
        Where to put the keys and settings that jobs read, if not beside the output.
    """

    path: Path
    kind: str
    jobs: tuple[int, int]
    lifetime: float | None
    options: Mapping[str, Any]
    scheduler_options: Mapping[str, Any]
    shared: Path | None

    @property
    def resources(self) -> Resources:
        """The workers of the cluster at its largest."""
        processes = self.options["processes"]
        memory = parse_bytes(self.options["memory"]) // processes
        return Resources(self.jobs[1] * processes, self.options["cores"] // processes, memory)

    def job(self, name: str, scheduler: str, config: Path) -> "Job":
        """Return a job whose workers join `scheduler`, with the Dask settings in `config`."""
        options = dict(self.options)
        unseen = f"this node cannot see {config.parent.parent}, which all machines must share"
        options["job_script_prologue"] = [
            f"cd {self._quoted(Path.cwd())}",
            *options.get("job_script_prologue", ()),
            f"export DASK_CONFIG={self._quoted(config)}",
            f"test -r {self._quoted(config)} || {{ echo {shlex.quote(unseen)} >&2; exit 1; }}",
        ]
        arguments = ["--preload-nanny", self._quoted(config.with_name(PRELOAD))]
        arguments += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        if self.lifetime:
            arguments += ["--lifetime", f"{self.lifetime:g}s"]
        options["worker_extra_args"] = [*arguments, *options.get("worker_extra_args", ())]
        options.setdefault("python", self._quoted(Path(sys.executable)))
        try:
            # With "tls://", a worker would give out its address on the way to the internet.
            return _job_type(self.kind)(scheduler, name=name, protocol="tls", **options)
        except (ValueError, TypeError, OSError) as error:
            raise InputError(f"{self.path}: {error}") from error

    def _quoted(self, path: Path) -> str:
        """Quote `path` for the shell. Queues read a script first, and they know no quoting."""
        if re.search(r"[\n\r$]" if self.kind == "htcondor" else r"[\n\r]", str(path)):
            raise InputError(
                f"{str(path)!r} cannot be written into a {self.kind} job script. "
                "Use a folder with a plainer name."
            )
        return shlex.quote(str(path))


def read_cluster_file(path: Path) -> ClusterFile:
    """Read and check a cluster file. Options that it omits come from Dask's configuration."""
    kind, options = _section(path)
    _check_names(path, kind, options)
    for key in ("cores", "memory", "processes", "walltime", "interface", *_LISTS):
        if (default := dask.config.get(f"jobqueue.{kind}.{key}", None)) not in (None, [], {}):
            options.setdefault(key, default)
    for key in _LISTS:
        if isinstance(options.get(key), str):
            options[key] = [options[key]]
    if "name" in options:
        options["job_name"] = options.pop("name")
    options = {"job_name": "dkt", "log_directory": LOG_FOLDER} | options
    try:
        _check_sizes(options)
        jobs = _jobs(options.pop("jobs", 1))
        lifetime = _lifetime(kind, options.pop("lifetime", None), options.get("walltime"))
        for key in ("job_name", "log_directory"):
            if not re.fullmatch(r"[\w.,+@/~-]+", str(options[key])):
                raise ValueError(f"{_shown(key)} must have no spaces or special characters")
        options["log_directory"] = str(Path(str(options["log_directory"])).expanduser())
        scheduler_options = _keyed(options.pop("scheduler_options", {}), "scheduler-options")
    except ValueError as error:
        raise InputError(f"{path}: {error}.") from None
    shared = options.pop("shared_temp_directory", None)
    shared = Path(str(shared)).expanduser().absolute() if shared else None
    return ClusterFile(path, kind, jobs, lifetime, options, scheduler_options, shared)


def walltime_seconds(kind: str, walltime: str) -> int:
    """Return the seconds in a time limit, which each kind of queue spells its own way."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", walltime)
    if not match:
        raise ValueError(f"walltime is {walltime!r}; write it like '04:00:00'")
    days, fields = match[1], [int(field) for field in match[2].split(":")]
    if days or kind == "oar" or len(fields) == 3:
        units = [3600, 60, 1]
    elif kind == "lsf":
        units = [3600, 60][-len(fields) :]
    elif kind == "slurm":
        units = [60, 1]
    else:
        units = [60, 1][-len(fields) :]
    return 86400 * int(days or 0) + sum(n * unit for n, unit in zip(fields, units, strict=False))


@cache
def _job_type(kind: str) -> "type[Job]":
    # Importing dask-jobqueue makes Ctrl-C exit with status 0, as if the run had finished.
    on_interrupt = signal.getsignal(signal.SIGINT)
    import dask_jobqueue

    signal.signal(signal.SIGINT, on_interrupt)
    return getattr(dask_jobqueue, f"{KINDS[kind]}Cluster").job_cls


class _Loader(yaml.SafeLoader):
    def construct_number(self, node: yaml.ScalarNode) -> float | str:
        """Keep as text what YAML would respell, such as 4:00:00, 0123, 1_2 and 2024.10."""
        for kind in int, float:
            with suppress(ValueError):
                if str(number := kind(node.value)) == node.value:
                    return number
        return node.value


for _tag in ("int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.construct_number)


def _section(path: Path) -> tuple[str, dict[str, Any]]:
    try:
        text = read_text(path).replace("\N{NO-BREAK SPACE}", " ")  # as copied from a web page
        content = _keyed(yaml.load(text, _Loader), "the file")
        content = _keyed(content.get("jobqueue", content), "jobqueue")
        if len(content) != 1 or not content.keys() <= KINDS.keys():
            raise ValueError(
                f"it must have one section, named {', '.join(KINDS)}, with the options "
                f"indented below it, but it has {', '.join(content) or 'none'}"
            )
        ((kind, options),) = content.items()
        return kind, _keyed(options, kind)
    except InputError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path} is not a cluster file: {' '.join(str(error).split())}.") from None


def _keyed(section: object, name: str) -> dict[str, Any]:
    """Return a section's options that have a value, under Python's spelling of their names."""
    if not isinstance(section, dict):
        raise ValueError(f"{name} must hold lines of the form 'option: value'")
    return {
        str(key).lower().replace("-", "_"): value
        for key, value in section.items()
        if value is not None
    }


def _check_names(path: Path, kind: str, options: Mapping[str, Any]) -> None:
    known = _OWN_OPTIONS | {
        name
        for job_type in _job_type(kind).__mro__
        if job_type.__module__.startswith("dask_jobqueue")
        for name, parameter in inspect.signature(job_type).parameters.items()
        if name not in _SET_BY_DKT and parameter.kind is not parameter.VAR_KEYWORD
    }
    for name in sorted(options.keys() - known):
        raise InputError(
            f"{path}: {kind} has no option '{_shown(name)}'. "
            f"Its options are {choices(_shown(name), map(_shown, known))}."
        )


def _check_sizes(options: dict[str, Any]) -> None:
    if not {"cores", "memory"} <= options.keys():
        raise ValueError("give each job's size, such as 'cores: 8' and 'memory: 32GB'")
    cores = options["cores"] = _count("cores", options["cores"])
    options["processes"] = _count("processes", options.get("processes", cores))
    if options["processes"] > cores:
        raise ValueError(f"processes is {options['processes']}, more than the {cores} cores")
    memory_bytes("memory", options["memory"])


def _count(name: str, value: object) -> int:
    if not re.fullmatch(r"[0-9]+", str(value)) or not 1 <= int(str(value)) <= MOST_JOBS:
        raise ValueError(f"{name} is {value!r}, not a whole number from 1 to {MOST_JOBS:,}")
    return int(str(value))


def _jobs(jobs: object) -> tuple[int, int]:
    if not isinstance(jobs, dict):
        return _count("jobs", jobs), _count("jobs", jobs)
    limits = _keyed(jobs, "jobs")
    if not {"maximum"} <= limits.keys() <= {"minimum", "maximum"}:
        raise ValueError("jobs must be a number, or like '{minimum: 1, maximum: 20}'")
    fewest = _count("minimum", limits.get("minimum") or 1)
    most = _count("maximum", limits["maximum"])
    if fewest > most:
        raise ValueError(f"the minimum of jobs, {fewest}, is above their maximum, {most}")
    return fewest, most


def _lifetime(kind: str, lifetime: object, walltime: object) -> float | None:
    limit = walltime_seconds(kind, str(walltime)) if walltime else None
    if lifetime is None:
        return limit - min(300, limit / 5) if limit else None
    try:
        seconds = parse_timedelta(str(lifetime))
    except (KeyError, ValueError, IndexError):
        raise ValueError(f"lifetime is {lifetime!r}; write it like '55 minutes'") from None
    if seconds <= 0 or (limit and seconds >= limit):
        raise ValueError(f"lifetime is {lifetime}; it must be above 0 and under the walltime")
    return seconds


def _shown(name: str) -> str:
    return name.replace("_", "-")
