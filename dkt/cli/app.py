"""The command tree, and how messages and mistakes reach the terminal."""

import gc
import logging
import sys
from contextlib import nullcontext
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dkt import __version__
from dkt.cli import classify, detect, detect_summary, review
from dkt.cli.options import PLACES, Tables, placed
from dkt.core.errors import InputError, ObjectStoreError
from dkt.runtime import guard

if TYPE_CHECKING:
    from dkt.runtime.connect import Placement

app = typer.Typer(
    help="Visual recognisers from scarce labels, on CPUs, with Dask.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
classify.app.command("review")(review.photos)
detect.app.command("review")(review.frames)
app.add_typer(classify.app, name="classify")
app.add_typer(detect.app, name="detect")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"dkt {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


class Job(StrEnum):
    classify = "classify"
    detect = "detect"


@app.command()
@placed
def demo(
    placement: "Placement",
    out: Annotated[Path, typer.Option(help="Where to write the two runs.")] = Path("dkt-demo"),
    only: Annotated[Job | None, typer.Option(help="Run this job alone.")] = None,
    tables: Tables = False,
) -> None:
    """Run both jobs, offline, on small samples that ship with dkt."""
    from dkt.demo.beside import beside
    from dkt.demo.detect import DetectDemo

    def classification() -> None:
        from dkt.demo.classify import ClassifyDemo

        first = ClassifyDemo(out / "classify")
        placement.run(first, lambda _: classify.print_study(first.out / "run", tables=tables))

    if only == Job.classify:
        return classification()
    second = DetectDemo(out / "detect")  # which refuses a faulty output before any work
    if not only:
        words = "demo", "--only=detect", f"--out={out}", *["--tables"] * tables
        with beside(*words) if placement.has_spare_cores else nullcontext():
            classification()
            print()
        if placement.has_spare_cores:
            return
    run, video = second.out / "run", second.video.absolute()
    placement.run(second, lambda _: detect_summary.print_study(run, tables=tables, Video=video))


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()


def run() -> None:
    """Run the command in ``sys.argv``. A user's mistake is one message and exit status 2."""
    handler, logger = logging.StreamHandler(), logging.getLogger("dkt")
    handler.setFormatter(_Formatter())
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
    if not {word.partition("=")[0] for word in sys.argv} & set(PLACES):
        guard.fork()
    try:
        app(prog_name="dkt")
    except (InputError, ObjectStoreError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    finally:
        gc.freeze()  # so that the exit does not search every object for cycles
