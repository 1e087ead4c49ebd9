"""`dkt detect`: the study, and its three steps."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dkt.cli.detect_options import (
    KIND_LIST,
    MENTORS,
    PICTURES,
    Classes,
    Columns,
    Extend,
    Format,
    Frames,
    Labelled,
    Labels,
    MaxSize,
    MinSize,
    Query,
    Rename,
    SomeClasses,
    Split,
    Test,
    UploadedAfter,
    boxes,
    frame_range,
    in_method,
    method,
    renames,
)
from dkt.cli.detect_summary import print_evaluation, print_study
from dkt.cli.options import Out, Overwrite, grouped, path_or_url, placed
from dkt.core.errors import counting_left_out

if TYPE_CHECKING:
    from dkt.detect.predict import Predicted

app = typer.Typer(help="Teach a fast detector from a slow, strong one.", no_args_is_help=True)


@app.command()
@placed
@boxes("test", Test)
@boxes("labelled", Labelled)
@grouped(method)
def run(
    pool: Annotated[
        list[Any], typer.Argument(parser=path_or_url, metavar="POOL...", help=PICTURES)
    ],
    *,
    classes: Classes,
    out: Out,
    mentor: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[CLASS=]MENTOR",
            help=f"{MENTORS} May repeat. By default a part model is trained on --labelled.",
        ),
    ] = None,
    kind: Annotated[
        list[str] | None,
        typer.Option(metavar=KIND_LIST, help="The apprentice's; template by default. May repeat."),
    ] = None,
    pool_frames: Frames = None,
    pool_split: Split = None,
    query: Query = None,
    uploaded_after: UploadedAfter = None,
    mentor_format: Format = None,
    mentor_columns: Columns = None,
    max_size: MaxSize = None,
    curve_points: Annotated[
        int, in_method("N", "Extra trainings for the curve of AP against boxes added.", min=0)
    ] = 2,
    self_training: Annotated[bool, in_method(None, "Compare with self-training.")] = True,
    overwrite: Overwrite = False,
    method: Any,
    labelled: Any,
    test: Any,
    placement: Any,
) -> None:
    """The whole study: a mentor labels the pool, an apprentice learns, and both are measured."""
    from dkt.detect.options import DetectOptions
    from dkt.detect.study import Study

    kinds = tuple(dict.fromkeys(kind or ["template"]))
    compared = {"curve_points": curve_points, "self_training": self_training}
    study = Study(
        pool,
        out,
        DetectOptions(kinds=kinds, max_size=max_size, **method | compared),
        classes=classes,
        labelled=labelled,
        mentors=mentor or (),
        test=test,
        reading={"format": mentor_format, "columns": mentor_columns},
        overwrite=overwrite,
        frames=frame_range("--pool-frames", pool_frames),
        split=pool_split,
        queries=query or (),
        uploaded_after=uploaded_after,
    )
    placement.run(study, partial(print_study, run=out))


@app.command()
@placed
@boxes("extend", Extend)
@boxes("labelled", Labelled)
@grouped(method)
def train(
    *,
    classes: Classes,
    out: Out,
    kind: Annotated[str, typer.Option(metavar=KIND_LIST, help="What to train.")] = "template",
    overwrite: Overwrite = False,
    method: Any,
    labelled: Any,
    extend: Any,
    placement: Any,
) -> None:
    """Train a detector on labels, on a mentor's boxes, or on both.

    With several classes, each is also a model at OUT/CLASS.
    """
    from dkt.detect.options import DetectOptions
    from dkt.detect.train import Train

    options = DetectOptions(kinds=(kind,), **method)
    step = Train(classes, out, options, labelled=labelled, extend=extend or (), overwrite=overwrite)
    placement.run(step, lambda detector: print(detector, f"Model: {out}", sep="\n"))


@app.command()
@placed
def predict(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=MENTORS)],
    inputs: Annotated[
        list[Any], typer.Argument(parser=path_or_url, metavar="INPUT...", help=PICTURES)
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
            help="The lowest score to write. By default the model's own, but zarr, coco and mot, "
            "from which AP is computed, get the low scores too.",
        ),
    ] = None,
    low_scores: Annotated[
        bool, typer.Option("--low-scores", help="Write boxes below the threshold, in any format.")
    ] = False,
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
    model_format: Format = None,
    model_columns: Columns = None,
    min_size: MinSize = None,
    max_size: MaxSize = None,
    overwrite: Overwrite = False,
    placement: Any,
) -> None:
    """Find objects in images and clips. Running it again looks only at what is new."""
    from dkt.detect.options import Scan
    from dkt.detect.predict import Predict

    step = Predict(
        model,
        inputs,
        out,
        Scan(min_size, max_size, fast),
        classes=classes or "all",
        rename=renames(rename),
        reading={"format": model_format, "columns": model_columns},
        out_format=out_format,
        threshold=threshold,
        low_scores=low_scores,
        draw=draw,
        overwrite=overwrite,
        frames=frame_range("--frames", frames),
        split=split,
        queries=query or (),
        uploaded_after=uploaded_after,
    )
    placement.run(step, partial(_print_predicted, out=out))


@app.command()
@counting_left_out()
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
    columns: Columns = None,
    detections_format: Format = None,
    detections_columns: Columns = None,
    overwrite: Overwrite = False,
) -> None:
    """Measure the average precision of detections. Options without a prefix narrow TRUTH."""
    from dkt.detect.evaluation import Evaluate

    step = Evaluate(
        detections,
        truth,
        out,
        classes=classes or "all",
        rename=renames(rename),
        reading={"format": detections_format, "columns": detections_columns},
        overwrite=overwrite,
        labels=labels,
        split=split,
        frames=frame_range("--frames", frames),
        format=format,
        columns=columns,
    )
    print_evaluation(step.run())


def _print_predicted(result: "Predicted", out: Path) -> None:
    line = f"{result.sure:,} boxes on {len(result.written.pictures):,} pictures are in {out}"
    if len(result.written.boxes) > result.sure:
        line += f", with {result.low:,} more below the threshold"
    elif result.low:
        line += f"; --low-scores adds the {result.low:,} below the threshold"
    print(line)
