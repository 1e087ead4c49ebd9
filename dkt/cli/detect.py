"""`dkt detect`: the study, and its three steps."""

from pathlib import Path
from typing import Annotated, Any

import typer

import dkt
from dkt.cli import detect_options as options
from dkt.cli.detect_options import (
    Classes,
    CurvePoints,
    Format,
    Frames,
    Groups,
    KindName,
    Labels,
    MaxAdded,
    MaxSize,
    MinSize,
    Preset,
    Query,
    Rename,
    SelfTraining,
    SomeClasses,
    Split,
    Threshold,
    UploadedAfter,
)
from dkt.cli.detect_output import print_results, print_study
from dkt.cli.options import Out, Overwrite, Seed, grouped, on_cluster, path_or_url

app = typer.Typer(help="Teach a fast detector from a slow, strong one.", no_args_is_help=True)

_PICTURES = "Images, clips, folders of both, or lists of URLs."
_MENTORS = "A dkt detector, a voc-release5 .mat file, hf:NAME, module:function or detections."


@app.command()
@on_cluster
@grouped(options.test)
@grouped(options.labelled)
def run(
    pool: Annotated[
        list[Any], typer.Argument(parser=path_or_url, metavar="POOL...", help=_PICTURES)
    ],
    *,
    classes: Classes,
    out: Out,
    mentor: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[CLASS=]MENTOR",
            help=f"{_MENTORS} May repeat. By default a part model is trained on --labelled.",
        ),
    ] = None,
    rename: Rename = None,
    kind: Annotated[
        list[KindName] | None,
        typer.Option(help="The apprentice's; template by default. Repeat it to compare kinds."),
    ] = None,
    pool_frames: Frames = None,
    pool_split: Split = None,
    query: Query = None,
    uploaded_after: UploadedAfter = None,
    threshold: Threshold = "auto",
    max_added: MaxAdded = 5000,
    min_size: MinSize = None,
    max_size: MaxSize = None,
    groups: Groups = None,
    curve_points: CurvePoints = 2,
    self_training: SelfTraining = True,
    preset: Preset = "default",
    seed: Seed = 0,
    overwrite: Overwrite = False,
    labelled: Any,
    test: Any,
) -> None:
    """The whole study: a mentor labels the pool, an apprentice learns, and both are measured."""
    results = dkt.run_detect_study(
        pool,
        out,
        classes=classes,
        labelled=labelled,
        mentors=mentor or (),
        test=test,
        rename=options.renames(rename),
        pool_frames=options.frame_range("--pool-frames", pool_frames),
        pool_split=pool_split,
        queries=query or (),
        uploaded_after=uploaded_after,
        groups=groups,
        kind=[each.value for each in kind or [KindName.template]],
        threshold=options.score(threshold),
        max_added=max_added,
        min_size=min_size,
        max_size=max_size,
        curve_points=curve_points,
        self_training=self_training,
        preset=preset,
        seed=seed,
        overwrite=overwrite,
    )
    print_study(results, out)


@app.command()
@on_cluster
@grouped(options.extend)
@grouped(options.labelled)
def train(
    *,
    classes: Classes,
    out: Out,
    kind: Annotated[KindName, typer.Option(help="The sort of detector.")] = KindName.template,
    rename: Rename = None,
    threshold: Threshold = "auto",
    max_added: MaxAdded = 5000,
    min_size: MinSize = None,
    groups: Groups = None,
    preset: Preset = "default",
    seed: Seed = 0,
    overwrite: Overwrite = False,
    labelled: Any,
    extend: Any,
) -> None:
    """Train a detector on labels, on a mentor's boxes, or on both.

    With several classes, --out becomes a folder with a model for each.
    """
    detectors = dkt.train_detectors(
        classes,
        out,
        labelled=labelled,
        extend=extend,
        threshold=options.score(threshold),
        kind=kind.value,
        rename=options.renames(rename),
        groups=groups,
        min_size=min_size,
        max_added=max_added,
        preset=preset,
        seed=seed,
        overwrite=overwrite,
    )
    print(*detectors.values(), f"Models: {out}", sep="\n")


@app.command()
@on_cluster
def predict(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help=f"{_MENTORS} Or a folder of dkt detectors.")
    ],
    inputs: Annotated[
        list[Any], typer.Argument(parser=path_or_url, metavar="INPUT...", help=_PICTURES)
    ],
    *,
    out: Out,
    classes: SomeClasses = None,
    rename: Rename = None,
    out_format: Annotated[
        str | None,
        typer.Option(
            metavar="zarr|coco|voc|yolo|mot|csv",
            help="By default coco for .json, mot for .txt, csv for .csv, and otherwise zarr.",
        ),
    ] = None,
    threshold: Annotated[
        float | None,
        typer.Option(
            metavar="SCORE",
            help="The lowest score to write. By default all, but the model's own threshold for "
            "voc, yolo and --draw.",
        ),
    ] = None,
    draw: Annotated[
        Path | None, typer.Option(metavar="FOLDER|FILE.mp4", help="Also draw the boxes, here.")
    ] = None,
    fast: Annotated[
        bool, typer.Option("--fast", help="Trade a little accuracy for speed.")
    ] = False,
    frames: Frames = None,
    split: Split = None,
    query: Query = None,
    uploaded_after: UploadedAfter = None,
    min_size: MinSize = None,
    max_size: MaxSize = None,
    seed: Annotated[int, typer.Option(help="Has no effect: nothing here is random.")] = 0,
    overwrite: Overwrite = False,
) -> None:
    """Find objects in images and clips. Running it again parses only what is new."""
    found = dkt.predict_boxes(
        model,
        inputs,
        out,
        classes=classes or "all",
        rename=options.renames(rename),
        frames=options.frame_range("--frames", frames),
        split=split,
        out_format=out_format,
        threshold=threshold,
        draw=draw,
        min_size=min_size,
        max_size=max_size,
        fast=fast,
        queries=query or (),
        uploaded_after=uploaded_after,
        overwrite=overwrite,
    )
    print(f"{len(found.boxes):,} boxes on {len(found.pictures):,} pictures are in {out}")


@app.command()
def evaluate(
    detections: Annotated[
        str,
        typer.Argument(metavar="DETECTIONS", help="A detections store, or boxes in any format."),
    ],
    truth: Annotated[str, typer.Argument(metavar="TRUTH", help="The labels.")],
    *,
    out: Out,
    classes: SomeClasses = None,
    rename: Rename = None,
    labels: Labels = None,
    split: Split = None,
    frames: Frames = None,
    format: Format = None,
    overwrite: Overwrite = False,
) -> None:
    """Measure the average precision of detections. The narrowing options apply to TRUTH."""
    results = dkt.evaluate_detections(
        detections,
        truth,
        out,
        classes=classes or "all",
        rename=options.renames(rename),
        labels=labels,
        split=split,
        frames=options.frame_range("--frames", frames),
        format=format,
        overwrite=overwrite,
    )
    print_results(results)
