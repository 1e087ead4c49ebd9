"""`dkt classify review` and `dkt detect review`."""

import os
import signal
import sys
import webbrowser
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dkt.cli.classify_options import Encoder, ImageSize, Kind
from dkt.cli.detect_options import (
    MENTORS,
    Boxed,
    Classes,
    PoolArgument,
    Prompt,
    Rename,
    boxes,
    narrowing,
    prompts,
    renames,
)
from dkt.cli.options import Seed, grouped, in_panel, path_or_url, placed
from dkt.runtime.guard import without_echo

if TYPE_CHECKING:
    from dkt.review.session import Session

Port = Annotated[int, in_panel("The page", "N", "Its port; 0 takes a free one.", min=0, max=65535)]
Browser = Annotated[bool, in_panel("The page", None, "Open it, if there is a desktop.")]


@placed
def photos(
    pool: Annotated[
        Any, typer.Argument(parser=path_or_url, metavar="POOL", help="Photos to label.")
    ],
    *,
    out: Annotated[
        Path, typer.Option(metavar="LABELS.csv", help="The table to write or continue.")
    ],
    model: Annotated[
        Path | None, typer.Option("--model", metavar="MODEL", help="Makes the first guesses.")
    ] = None,
    labelled: Annotated[
        Path | None, typer.Option(metavar="SET", help="Earlier labels, to copy into the table.")
    ] = None,
    label_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="The table's labels, where several could be.")
    ] = None,
    kind: Kind = None,
    encoder: Encoder = None,
    image_size: ImageSize = None,
    seed: Seed = 0,
    port: Port = 0,
    browser: Browser = True,
    placement: Any,
) -> None:
    """Label photos on a local page, whose guesses improve as you go. The table is a SET."""
    from dkt.classify.options import ClassifyOptions
    from dkt.review.classify import ReviewPhotos

    options = ClassifyOptions(kind=kind, encoder=encoder, image_size=image_size, seed=seed)
    step = ReviewPhotos(pool, out, options, model, labelled, label_column)
    placement.run(step, lambda session: _serve(session, port, browser))


@placed
@boxes("labelled", Boxed)
@grouped(narrowing)
def frames(
    pool: PoolArgument,
    *,
    classes: Classes,
    out: Annotated[
        Path, typer.Option(metavar="LABELS.json", help="The COCO file to write or continue.")
    ],
    model: Annotated[
        str | None, typer.Option("--model", metavar="MODEL", help=f"What guesses. {MENTORS}")
    ] = None,
    count: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="New frames to line up: 100, or 20 for a slow model."
        ),
    ] = None,
    prompt: Prompt = None,
    rename: Rename = None,
    seed: Seed = 0,
    port: Port = 0,
    browser: Browser = True,
    labelled: Any,
    narrowing: dict[str, Any],
    placement: Any,
) -> None:
    """Box frames on a local page, from a model's guesses. The file serves as --labelled."""
    from dkt.review.detect import ReviewFrames

    choice = {"classes": classes, "model": model, "prompts": prompts(prompt), "seed": seed}
    step = ReviewFrames(
        pool, out, count, narrowing, labelled=labelled or (), rename=renames(rename), **choice
    )
    placement.run(step, lambda session: _serve(session, port, browser))


def _serve(session: "Session", port: int, browser: bool) -> None:
    """Serve until the user ends the command, and then say what has come of it."""
    from dkt.review.server import ReviewPage

    signal.signal(signal.SIGTERM, without_echo(signal.default_int_handler))
    with ReviewPage(session, port) as page, suppress(KeyboardInterrupt):
        print(f"Review: {page.url}")
        print(f"For this page on another machine, first run: {page.tunnel}")
        print(f"All you do there is saved at once, in {page.path}. Ctrl-C ends.", flush=True)
        has_desktop = sys.platform != "linux" or {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys()
        if browser and has_desktop and sys.stdout.isatty() and "SSH_CONNECTION" not in os.environ:
            webbrowser.open(page.ticket())
        page.wait()
    print(f"\n{session.verdict().text(Path())}")
