"""The options that the commands of `dkt detect` share."""

from collections.abc import Callable
from functools import partial
from inspect import Parameter, Signature
from typing import Annotated, Any, Literal

import typer

from dkt.cli.options import Command, Seed, grouped, in_panel, path_or_url
from dkt.core.errors import InputError
from dkt.detect.kinds import KINDS

PICTURES = "Images, clips, folders of both, or lists of URLs."
MENTORS = (
    "A dkt detector, detr, owlvit (for any class, by text), hf:NAME, a voc-release5 .mat, "
    "module:function or detections."
)
KIND_LIST = "|".join(KINDS)

_narrow = partial(in_panel, "Narrowing the inputs")
_set = partial(typer.Option, parser=path_or_url, metavar="SET")
in_method = partial(in_panel, "The method")

Classes = Annotated[
    list[str], typer.Option("--class", metavar="NAME", help="May repeat; all takes every class.")
]
SomeClasses = Annotated[
    list[str] | None, typer.Option("--class", metavar="NAME", help="May repeat; by default all.")
]
Rename = Annotated[
    list[str] | None,
    typer.Option(metavar="THEIRS=YOURS", help="Map a mentor's class name to yours. May repeat."),
]
Prompt = Annotated[
    list[str] | None,
    typer.Option(metavar="CLASS=TEXT", help="What owlvit looks for, if not the name. May repeat."),
]
PoolArgument = Annotated[
    list[Any], typer.Argument(parser=path_or_url, metavar="POOL...", help=PICTURES)
]
Labels = Annotated[str | None, _narrow("FILE", "Its boxes, if kept apart from its clip or images.")]
Split = Annotated[str | None, _narrow("NAME", "Its part to use, such as trainval.")]
Frames = Annotated[str | None, _narrow("A:B:STEP", "Its frames, from 0, in each clip.")]
Format = Annotated[str | None, _narrow("NAME", "Its format, such as voc, coco, yolo, mot or csv.")]
Columns = Annotated[
    str | None, _narrow("ROLE=NAME,...", "Which column is which, such as label=species,score=p.")
]
_NARROWING = {
    "labels": Labels,
    "split": Split,
    "frames": Frames,
    "format": Format,
    "columns": Columns,
}
Labelled = Annotated[Any, _set(help="Pictures with boxes, to learn from.")]
Boxed = Annotated[
    list[str] | None,
    typer.Option(metavar="SET", help="Pictures that have boxes, and are not offered. May repeat."),
]
Test = Annotated[Any, _set(help="Pictures with boxes, to measure on.")]
Extend = Annotated[
    list[str] | None,
    typer.Option(metavar="DETECTIONS", help="A mentor's boxes, or corrected ones. May repeat."),
]
Query = Annotated[list[str] | None, _narrow("TEXT", "Download this query's URLs only. May repeat.")]
UploadedAfter = Annotated[
    str | None, _narrow("DATE", "Download only what is later than this year or day.")
]
MinSize = Annotated[
    float | None, in_method("PIXELS", "The height of the smallest objects to look for.")
]
MaxSize = Annotated[float | None, in_method("PIXELS", "The height of the largest.")]


def method(
    rename: Rename = None,
    threshold: Annotated[
        str, in_method("auto|SCORE", "The score from which a mentor's boxes are added.")
    ] = "auto",
    max_added: Annotated[
        int | None,
        in_method("N", "The most boxes to add for a class: 5000, or if neural all.", min=1),
    ] = None,
    min_size: MinSize = None,
    groups: Annotated[
        str | None, in_method("FILE", "A path,group table of what no split may separate.")
    ] = None,
    preset: Annotated[
        Literal["default", "paper"],
        in_method(None, "paper keeps repeats, and mines no pool negatives."),
    ] = "default",
    backbone: Annotated[
        str | None, in_method("NAME", "The pretrained network that --kind neural starts from.")
    ] = None,
    epochs: Annotated[
        int | None,
        in_method("N", "Its passes over the data; by default dkt chooses.", min=1),
    ] = None,
    seed: Seed = 0,
) -> dict[str, Any]:
    """Return the options that `run` and `train` share."""
    return {
        "rename": renames(rename),
        "threshold": score(threshold),
        "max_added": max_added,
        "min_size": min_size,
        "groups": groups,
        "preset": preset,
        "backbone": backbone,
        "epochs": epochs,
        "seed": seed,
    }


def narrowing(
    pool_frames: Frames = None,
    pool_split: Split = None,
    query: Query = None,
    uploaded_after: UploadedAfter = None,
) -> dict[str, Any]:
    """Return what narrows a POOL, as `Pool` takes it."""
    return {
        "frames": frame_range("--pool-frames", pool_frames),
        "split": pool_split,
        "queries": query or (),
        "uploaded_after": uploaded_after,
    }


def boxes(name: str, annotation: Any) -> Callable[[Command], Command]:
    """Give a command the input ``--NAME``, and the options ``--NAME-split`` and so on to narrow it.

    The command gets the input as it was given, or its boxes if it is narrowed.
    """

    def read(**options: Any) -> Any:
        given = options.pop(name)
        if not any(options.values()):
            return given
        if not given:
            raise InputError(f"Options that start with --{name}- narrow --{name}. Give it too.")
        from dkt.detect.mentors.stored import read_boxes

        how = {key.removeprefix(f"{name}_"): value for key, value in options.items()}
        how["frames"] = frame_range(f"--{name}-frames", how["frames"])
        if isinstance(given, list):
            return [read_boxes(each, **how) for each in given]
        return read_boxes(given, **how)

    kinds = {name: annotation} | {f"{name}_{key}": kind for key, kind in _NARROWING.items()}
    option = partial(Parameter, kind=Parameter.KEYWORD_ONLY, default=None)
    signature = Signature([option(key, annotation=kind) for key, kind in kinds.items()])
    read.__name__, read.__signature__ = name, signature  # type: ignore[attr-defined]
    return grouped(read)


def frame_range(option: str, text: str | None) -> slice:
    """Parse ``A:B:STEP`` as Python does a slice."""
    try:
        numbers = [int(part) if part.strip() else None for part in (text or ":").split(":")]
    except ValueError:
        numbers = []
    if len(numbers) not in (2, 3):
        raise InputError(f"{option} is {text!r}. Write START:STOP:STEP, as in 0:400:8 or ::10.")
    return slice(*numbers)


def score(text: str) -> float | None:
    """Parse a threshold, where None is ``auto``."""
    try:
        return None if text.lower() == "auto" else float(text)
    except ValueError:
        raise InputError(f"--threshold is {text!r}. Give auto, or a score such as -0.5.") from None


def renames(pairs: list[str] | None) -> dict[str, str]:
    """Parse each ``THEIRS=YOURS``."""
    parts = [pair.partition("=") for pair in pairs or ()]
    for theirs, equals, ours in parts:
        if not (theirs and ours):
            raise InputError(f"--rename is {theirs + equals + ours!r}. Write it as in truck=car.")
    return {theirs: ours for theirs, _, ours in parts}


def prompts(pairs: list[str] | None) -> dict[str, list[str]]:
    """Parse each ``CLASS=TEXT``."""
    texts: dict[str, list[str]] = {}
    for pair in pairs or ():
        name, _, text = map(str.strip, pair.partition("="))
        if not (name and text):
            raise InputError(f"--prompt is {pair!r}. Write it as in 'fox=a red fox'.")
        texts.setdefault(name, []).append(text)
    return texts


def budget(text: str | None) -> Any:
    """Parse ``N|all``. The step refuses anything else."""
    return text and (int(text) if text.isdecimal() else text.lower())
