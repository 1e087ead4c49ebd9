"""Options that the long commands share, and the decorator that gives a command its cluster."""

import functools
import inspect
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

Seed = Annotated[int, typer.Option(min=0, help="Seed of every random choice.")]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace finished work that other settings made.")
]
Out = Annotated[Path, typer.Option("--out", help="Where to write the result.")]


def _where(*names: str, help: str, **details: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Where the work runs", **details)


def _placement(
    *,
    workers: Annotated[
        int | None,
        _where(min=1, metavar="N", help="Worker processes on this machine; by default one a core."),
    ] = None,
    worker_memory: Annotated[
        str | None, _where(metavar="SIZE", help="Memory limit of each of those, such as 3GB.")
    ] = None,
    cluster: Annotated[
        Path | None,
        _where(metavar="FILE.yaml", help="Run in Slurm, PBS, SGE, LSF or HTCondor jobs."),
    ] = None,
    scheduler: Annotated[
        str | None, _where(metavar="ADDRESS", help="Join a running Dask cluster.")
    ] = None,
    dry_run: Annotated[
        bool, _where("--dry-run", help="Print the memory, disk and time needed, and write nothing.")
    ] = False,
) -> None:
    """The parameters that `on_cluster` adds to a command."""


def on_cluster(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that say where work runs to a typer `command`, and run it there.

    The command's ``out`` is locked meanwhile. Workers must see it and every other path argument.
    """
    signature = inspect.signature(command, eval_str=True)
    added = inspect.signature(_placement).parameters

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        from dkt.cluster.connect import Placement, connect

        placement = Placement(**{name: arguments.pop(name) for name in added})
        inputs = _paths(value for name, value in arguments.items() if name != "out")
        with connect(placement, inputs, arguments.get("out")):
            command(**arguments)

    parameters = [*signature.parameters.values(), *added.values()]
    run.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _paths(values: Iterable[object]) -> list[Path]:
    lists = (value if isinstance(value, list) else [value] for value in values)
    return [item for items in lists for item in items if isinstance(item, Path)]
