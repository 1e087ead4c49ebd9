"""`dkt detect`: the study, and its steps."""

import shlex
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dkt.cli.detect_options import (
    KIND_LIST,
    MENTORS,
    PICTURES,
    Boxed,
    Classes,
    Columns,
    Extend,
    Format,
    Frames,
    Labelled,
    Labels,
    MaxSize,
    MinSize,
    PoolArgument,
    Prompt,
    Query,
    Rename,
    SomeClasses,
    Split,
    Test,
    UploadedAfter,
    boxes,
    budget,
    frame_range,
    in_method,
    method,
    narrowing,
    prompts,
    renames,
)
from dkt.cli.detect_summary import print_evaluation, print_study, print_trained
from dkt.cli.options import Out, Overwrite, Seed, Tables, grouped, path_or_url, placed
from dkt.core.errors import counting_left_out

if TYPE_CHECKING:
    from dkt.detect.predict import Predicted

app = typer.Typer(help="Teach a fast detector from a slow, strong one.", no_args_is_help=True)


@app.command()
@placed
@boxes("test", Test)
@boxes("labelled", Labelled)
@grouped(method)
@grouped(narrowing)
def run(
    pool: PoolArgument,
    *,
    classes: Classes,
    out: Out,
    mentor: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[CLASS=]MENTOR",
            help=f"{MENTORS} May repeat. By default one is trained on --labelled.",
        ),
    ] = None,
    prompt: Prompt = None,
    mentor_images: Annotated[
        str | None,
        typer.Option(
            metavar="N|all",
            help="How many of the pool's pictures the mentor sees, the most useful. By default a "
            "pretrained network sees 1500, and any other all.",
        ),
    ] = None,
    kind: Annotated[
        list[str] | None,
        typer.Option(metavar=KIND_LIST, help="The apprentice's; template by default. May repeat."),
    ] = None,
    mentor_format: Format = None,
    mentor_columns: Columns = None,
    max_size: MaxSize = None,
    curve_points: Annotated[
        int | None,
        in_method("N", "Extra trainings for the curve of AP: 2, or if neural 0.", min=0),
    ] = None,
    self_training: Annotated[
        bool | None,
        in_method(
            None,
            "Compare with self-training; by default unless neural.",
            "--self-training/--no-self-training",
        ),
    ] = None,
    tables: Tables = False,
    overwrite: Overwrite = False,
    narrowing: Any,
    method: Any,
    labelled: Any,
    test: Any,
    placement: Any,
) -> None:
    """The whole study: a mentor labels the pool, an apprentice learns, and both are measured."""
    from dkt.detect.options import DetectOptions
    from dkt.detect.study import Study

    options = DetectOptions.of(
        kind or "template",
        prompts=prompts(prompt),
        mentor_images=budget(mentor_images),
        max_size=max_size,
        curve_points=curve_points,
        self_training=self_training,
        **method,
    )
    study = Study(
        pool,
        out,
        options,
        classes=classes,
        labelled=labelled,
        mentors=mentor or (),
        test=test,
        reading={"format": mentor_format, "columns": mentor_columns},
        overwrite=overwrite,
        arguments=sys.argv[1:] if sys.argv[1:3] == ["detect", "run"] else (),
        **narrowing,
    )
    placement.run(study, lambda _: print_study(out, tables=tables))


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

    options = DetectOptions.of(kind, **method)
    step = Train(classes, out, options, labelled=labelled, extend=extend or (), overwrite=overwrite)
    placement.run(step, partial(print_trained, step=step))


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
    prompt: Prompt = None,
    mentor_images: Annotated[
        str | None,
        typer.Option(metavar="N|all", help="Look only at the N most useful to learn from."),
    ] = None,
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
    counts: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.csv",
            help="Also write a row for every picture, with its time and a count for each class.",
        ),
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

    narrowing = {"split": split, "queries": query or (), "uploaded_after": uploaded_after}
    step = Predict(
        model,
        inputs,
        out,
        Scan(min_size, max_size, fast),
        {**narrowing, "frames": frame_range("--frames", frames)},
        classes=classes or "all",
        rename=renames(rename),
        prompts=prompts(prompt),
        reading={"format": model_format, "columns": model_columns},
        mentor_images=budget(mentor_images),
        out_format=out_format,
        threshold=threshold,
        low_scores=low_scores,
        draw=draw,
        counts=counts,
        overwrite=overwrite,
    )
    placement.run(step, partial(_print_predicted, out=out, counts=counts))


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
    columns: Columns = None,
    detections_format: Format = None,
    detections_columns: Columns = None,
    tables: Tables = False,
    overwrite: Overwrite = False,
) -> None:
    """Measure the average precision of detections. Options without a prefix narrow TRUTH."""
    from dkt.detect.evaluation import Evaluate

    with counting_left_out():
        evaluation = Evaluate(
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
        ).run()
    typed = [detections, *(f"--rename={pair}" for pair in rename or ())]
    reading = {"--model-format": detections_format, "--model-columns": detections_columns}
    typed += [f"{option}={value}" for option, value in reading.items() if value]
    print_evaluation(evaluation, typed, out, tables=tables)


@app.command()
@placed
@boxes("labelled", Boxed)
@grouped(narrowing)
def suggest(
    pool: PoolArgument,
    *,
    count: Annotated[int, typer.Option(metavar="N", help="How many pictures to choose.")],
    out: Out,
    model: Annotated[
        str | None, typer.Option("--model", metavar="MODEL", help=f"What guesses. {MENTORS}")
    ] = None,
    classes: SomeClasses = None,
    prompt: Prompt = None,
    rename: Rename = None,
    out_format: Annotated[str, typer.Option(metavar="voc|yolo", help="Your tool's.")] = "voc",
    seed: Seed = 0,
    overwrite: Overwrite = False,
    narrowing: Any,
    labelled: Any,
    placement: Any,
) -> None:
    """Export the pictures that are most worth your boxes, with a model's guesses to correct."""
    from dkt.detect.mentors.stored import EXPORTED_SCORES
    from dkt.detect.steering import TABLE
    from dkt.detect.suggest import Suggest

    step = Suggest(
        pool,
        out,
        count,
        narrowing,
        labelled=labelled or (),
        out_format=out_format,
        overwrite=overwrite,
        model=model,
        classes=classes or "all",
        prompts=prompts(prompt),
        rename=renames(rename),
        seed=seed,
    )

    def show(table: Any) -> None:
        names = [word for name in classes or ["all"] for word in ("--class", name)]
        sets = [f"--extend={each}" for each in labelled or () if isinstance(each, str)]
        train = ["train", *names, f"--labelled={out}", *sets, f"--out={out}-model"]
        guesses = f", with {table['guesses'].sum():,} guessed boxes," if model else ""
        print(f"{len(table):,} pictures{guesses} are in {out}. {out / TABLE} ranks them.")
        print("Box every object with a labelling tool. A picture that you change is labelled;")
        print(f"if you check them all, delete {out / EXPORTED_SCORES}, and all are.")
        print(f"Next: dkt detect {shlex.join(train)}")

    placement.run(step, show)


@app.command()
def export(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A detector of --kind neural.")],
    *,
    out: Out,
    overwrite: Overwrite = False,
) -> None:
    """Write a neural detector as one ONNX file, which needs only onnxruntime."""
    from dkt.detect.export import export_detector

    print(f"The model is in {export_detector(model, out, overwrite=overwrite)}")


def _print_predicted(result: "Predicted", out: Path, counts: Path | None) -> None:
    line = f"{result.sure:,} boxes on {len(result.written.pictures):,} pictures are in {out}"
    if len(result.written.boxes) > result.sure:
        line += f", with {result.low:,} more below the threshold"
    elif result.low:
        line += f"; --low-scores adds the {result.low:,} below the threshold"
    print(line)
    if result.counts is not None:
        states = result.counts["status"].value_counts()
        print(f"The counts are in {counts}: {', '.join(f'{n:,} {s}' for s, n in states.items())}")
