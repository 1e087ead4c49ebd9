"""Options that the long commands share, and decorators that add groups of options to one."""

import functools
import inspect
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer

from dkt.core.errors import counting_left_out

Seed = Annotated[int, typer.Option(min=0, help="Seed of every random choice.")]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace files at the output that are yours, or edited.")
]
Out = Annotated[Path, typer.Option("--out", help="Where to write the result.")]
Tables = Annotated[
    bool, typer.Option("--tables", help="Print the papers' comparison tables after the verdict.")
]


Command = Callable[..., None]


def path_or_url(text: str) -> Path | str:
    """Keep a URL as text, since a `Path` would drop one of its slashes."""
    return text if "://" in text else Path(text)


def in_panel(panel: str, metavar: str | None, help: str, *names: str, **details: Any) -> Any:
    """Return an option that ``--help`` lists under the title `panel`."""
    return typer.Option(*names, metavar=metavar, help=help, rich_help_panel=panel, **details)


PLACES = "--workers", "--worker-memory", "--cluster", "--scheduler"
_where = functools.partial(in_panel, "Where the work runs")


def placement(
    *,
    workers: Annotated[
        int | None,
        _where("N", "Worker processes here; by default one a core, for long work alone.", min=1),
    ] = None,
    worker_memory: Annotated[
        str | None, _where("SIZE", "Memory limit of each of those, such as 3GB.")
    ] = None,
    cluster: Annotated[
        Path | None,
        _where("FILE.yaml", "Run in Slurm, PBS, SGE, LSF or HTCondor jobs."),
    ] = None,
    scheduler: Annotated[str | None, _where("ADDRESS", "Join a running Dask cluster.")] = None,
    dry_run: Annotated[
        bool, _where(None, "Print the memory, disk and time needed; write nothing.", "--dry-run")
    ] = False,
) -> None:
    """The parameters that `placed` adds to a command."""


def placed(command: Command) -> Command:
    """Give a command the options that say where work runs, as its parameter ``placement``.

    Workers must see every path among its arguments.
    """

    def run(where: dict[str, Any], arguments: dict[str, Any]) -> None:
        from dkt.runtime.connect import Placement

        inputs = _paths(value for name, value in arguments.items() if name != "out")
        with ExitStack() as tally:
            tally.enter_context(counting_left_out())
            command(**arguments, placement=Placement(**where, inputs=inputs, tally=tally))

    return _with_options(command, placement, run)


def grouped(build: Callable[..., object]) -> Callable[[Command], Command]:
    """Give a command the options of `build`, and its result as the parameter of the same name."""

    def decorate(command: Command) -> Command:
        def run(options: dict[str, Any], arguments: dict[str, Any]) -> None:
            command(**arguments, **{build.__name__: build(**options)})

        return _with_options(command, build, run)

    return decorate


def _with_options(command: Command, group: Callable[..., object], run: Command) -> Command:
    """Return a command with the parameters of `group` too, which calls ``run(those, the rest)``."""
    added = inspect.signature(group).parameters
    own = dict(inspect.signature(command).parameters)
    own.pop(group.__name__, None)

    @functools.wraps(command)
    def wider(**arguments: Any) -> None:
        _refuse_addresses(arguments)
        run({name: arguments.pop(name) for name in added}, arguments)

    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (*own.values(), *added.values())]
    wider.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wider.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wider


def _refuse_addresses(arguments: dict[str, Any]) -> None:
    """Refuse an address where a path is wanted, and one with credentials anywhere."""
    from dkt.io.remote import is_remote, require_local, safe_address

    for name, value in arguments.items():
        for item in value if isinstance(value, list) else [value]:
            if is_remote(item):
                safe_address(item)
            elif isinstance(item, Path) and (name == "out" or not item.exists()):
                require_local(item, "A model" if name == "model" else f"--{name.replace('_', '-')}")


def _paths(values: Iterable[object]) -> list[Path]:
    lists = (value if isinstance(value, list) else [value] for value in values)
    return [item for items in lists for item in items if isinstance(item, Path)]
