"""`dkt classify`: the study, and its steps."""

import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dkt.cli import classify_options
from dkt.cli.classify_options import (
    Bits,
    Codebook,
    Encoder,
    Groups,
    ImageSize,
    Kind,
    LabelColumn,
    Labels,
    Model,
    MultiLabel,
    NewClasses,
    OptionalSet,
    Pool,
    Set,
    Split,
    StoreOut,
    Test,
    Val,
    Withhold,
)
from dkt.cli.classify_tables import print_tables
from dkt.cli.options import Out, Overwrite, Seed, Tables, grouped, path_or_url, placed
from dkt.core.errors import InputError

if TYPE_CHECKING:
    from dkt.classify.advice import Typed

_NOT_REPEATED = "out", "overwrite", "tables"

app = typer.Typer(help="Recognise classes from few labels, or none.", no_args_is_help=True)


@app.command()
@placed
@grouped(classify_options.options)
@grouped(classify_options.knowledge)
def run(
    source: OptionalSet = None,
    *,
    out: Out,
    labels: Labels = None,
    label_column: LabelColumn = None,
    split: Split = None,
    groups: Groups = None,
    multi_label: MultiLabel = False,
    pool: Pool = None,
    test: Test = None,
    test_labels: Labels = None,
    test_label_column: LabelColumn = None,
    test_split: Split = None,
    val: Val = None,
    val_labels: Labels = None,
    val_label_column: LabelColumn = None,
    val_split: Split = None,
    withhold: Withhold = None,
    new_classes: NewClasses = None,
    tables: Tables = False,
    context: typer.Context,
    knowledge: Any,
    options: Any,
    placement: Any,
) -> None:
    """The whole study: features, models, every method's errors, and a report.

    Training settings that you leave open are chosen on held-out rows.
    """
    from dkt.classify.study import Study

    sets = _labelled(
        _Input("SET", source, labels, label_column, split, groups),
        knowledge,
        {"multi_label": multi_label, "new_classes": new_classes, "pool": pool},
        test=_Input("--test", test, test_labels, test_label_column, test_split),
        val=_Input("--val", val, val_labels, val_label_column, val_split),
    )
    options = replace(options, knowledge=knowledge)
    typed = _typed(context)
    step = Study(sets, out, options, withhold=withhold, new_classes=new_classes, typed=typed)
    placement.run(step, lambda _: print_study(out, tables=tables))


@app.command()
@placed
def features(
    source: Set,
    *,
    out: StoreOut,
    codebook: Codebook = None,
    labels: Labels = None,
    label_column: LabelColumn = None,
    split: Split = None,
    groups: Groups = None,
    multi_label: MultiLabel = False,
    withhold: Withhold = None,
    kind: Kind = None,
    encoder: Encoder = None,
    image_size: ImageSize = None,
    bits: Bits = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
    placement: Any,
) -> None:
    """Turn images, or features made elsewhere, into a feature store."""
    from dkt.classify.encoders.extract import Extraction
    from dkt.classify.splits import withheld_classes

    def show(store: Any) -> None:
        print(f"{store.good.sum():,} rows of {store.shape[1]:,} features are in {store.path}")

    found = _Input("SET", source, labels, label_column, split, groups).read(multi_label=multi_label)
    step = Extraction(
        found,
        out,
        codebook=codebook,
        withhold=withheld_classes(withhold, found.classes, seed),
        kind=kind,
        encoder=encoder,
        image_size=image_size,
        bits=bits,
        seed=seed,
        overwrite=overwrite,
        fetch=True,
    )
    placement.run(step, show)


@app.command()
@placed
@grouped(classify_options.options)
@grouped(classify_options.knowledge)
def train(
    source: OptionalSet = None,
    *,
    out: Out,
    labels: Labels = None,
    label_column: LabelColumn = None,
    split: Split = None,
    groups: Groups = None,
    multi_label: MultiLabel = False,
    pool: Pool = None,
    new_classes: NewClasses = None,
    val: Val = None,
    val_labels: Labels = None,
    val_label_column: LabelColumn = None,
    val_split: Split = None,
    withhold: Withhold = None,
    tables: Tables = False,
    context: typer.Context,
    knowledge: Any,
    options: Any,
    placement: Any,
) -> None:
    """Train a model, on every label. With a model as the SET, add --new-classes to a copy of it."""
    from dkt.classify.extend import Extend, is_model
    from dkt.classify.verdicts import JudgedTrain, of_training

    def show(model: Any) -> None:
        print(of_training(model, step, _typed(context)).text(Path()))
        if tables and len(errors := model.validation_error):
            print("\nThe SVMs' validation top-1 error (%), of the mean and the last weights")
            print(errors.round(1).to_string())

    options = replace(options, knowledge=knowledge)
    if is_model(source):
        step: Any = Extend(source, out, options, new_classes, unused=(pool, val, withhold, labels))
        return placement.run(step, show)
    sets = _labelled(
        _Input("SET", source, labels, label_column, split, groups),
        knowledge,
        {"multi_label": multi_label, "new_classes": new_classes, "pool": pool},
        val=_Input("--val", val, val_labels, val_label_column, val_split),
    )
    step = JudgedTrain.of(sets, out, options, withhold, new_classes)
    return placement.run(step, show)


@app.command()
@placed
@grouped(classify_options.knowledge)
def predict(
    model: Model,
    source: Set,
    *,
    out: Out,
    labels: Labels = None,
    split: Split = None,
    new_classes: NewClasses = None,
    only_classes: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Answer with these classes alone.")
    ] = None,
    method: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="One of the results' methods, in place of default."),
    ] = None,
    top: Annotated[int, typer.Option(min=1, metavar="N", help="Answers an image.")] = 1,
    unknown: Annotated[
        float | None,
        typer.Option(
            metavar="SHARE",
            help='Answer "unknown" for this share of the images of unlisted classes, such as 0.8.',
        ),
    ] = None,
    overwrite: Overwrite = False,
    context: typer.Context,
    knowledge: Any,
    placement: Any,
) -> None:
    """Recognise each image of a set. New classes need no retraining, and are explained."""
    from dkt.classify.predict import Predict
    from dkt.io.labels import NO_LABELS

    def show(answers: Any) -> None:
        print(step.verdict(answers, _typed(context)).text(Path()))

    step = Predict(
        model,
        _Input("SET", source, labels, NO_LABELS, split).read(knowledge),
        out,
        new_classes=new_classes,
        only_classes=only_classes,
        knowledge=knowledge,
        method=method,
        top=top,
        unknown=unknown,
        overwrite=overwrite,
    )
    placement.run(step, show)


@app.command()
@placed
@grouped(classify_options.knowledge)
def evaluate(
    model: Model,
    source: Set,
    *,
    out: Out,
    labels: Labels = None,
    label_column: LabelColumn = None,
    split: Split = None,
    overwrite: Overwrite = False,
    tables: Tables = False,
    context: typer.Context,
    knowledge: Any,
    placement: Any,
) -> None:
    """Measure a model on labelled photos that did not train it: overall, by class and by photo."""
    from dkt.classify.model import load_classifier
    from dkt.classify.predict import Evaluate

    def show(evaluation: Any) -> None:
        print(step.verdict(evaluation, _typed(context)).text(Path()))
        if tables:
            print_tables(evaluation.results)

    loaded = load_classifier(model)
    found = _Input("SET", source, labels, label_column, split).read(knowledge, loaded.multi_label)
    step = Evaluate(loaded, found, out, knowledge=knowledge, overwrite=overwrite)
    placement.run(step, show)


@app.command()
@placed
def suggest(
    pool: Annotated[
        Any, typer.Argument(parser=path_or_url, metavar="POOL", help="Photos to choose from.")
    ],
    *,
    count: Annotated[int, typer.Option(min=1, metavar="N", help="How many to choose.")],
    out: Out,
    model: Annotated[
        Path | None, typer.Option("--model", metavar="MODEL", help="Choose what this one needs.")
    ] = None,
    labelled: Annotated[
        Path | None,
        typer.Option(metavar="SET", help="Earlier labels, to carry into the new table."),
    ] = None,
    multi_label: MultiLabel = False,
    kind: Kind = None,
    encoder: Encoder = None,
    image_size: ImageSize = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
    placement: Any,
) -> None:
    """Choose the photos that are most worth labelling. Filled in, the table is a SET."""
    from dkt.classify.options import ClassifyOptions
    from dkt.classify.suggest import Suggest, feature_options

    def show(table: Any) -> None:
        print(f"{(table['label'] == '').sum():,} photos to label are in {out}")
        given = [out] if step.is_set else [pool, "--labels", out]
        words = ["dkt", "classify", "train", *given, "--pool", pool]
        words += feature_options(options, step.model) + ["--multi-label"] * step.multi_label
        print(f"Fill in its label column. Next: {shlex.join(map(str, words))} --out model")

    options = ClassifyOptions(
        kind=kind, encoder=encoder, image_size=image_size, seed=seed, overwrite=overwrite
    )
    step = Suggest(
        pool, out, count, options, model=model, labelled=labelled, multi_label=multi_label
    )
    placement.run(step, show)


@app.command()
def export(model: Model, *, out: Out, overwrite: Overwrite = False) -> None:
    """Write a model on a pretrained network as one ONNX file, which needs only onnxruntime."""
    from dkt.classify.extend import export_classifier

    print(f"The model is in {export_classifier(model, out, overwrite=overwrite)}")


@dataclass(frozen=True)
class _Input:
    """A set, with the options that narrow it."""

    option: str
    source: Any
    labels: Path | str | None
    label_column: str | None
    split: str | None
    groups: str | None = None

    def read(self, knowledge: Any = None, multi_label: bool = False) -> Any:
        """List the set, if it is given. ILSVRC's meta.mat also names the numbers in labels."""
        from dkt.classify.encoders.sets import read_set

        if self.source is None:
            if self.labels or self.label_column or self.split:
                raise InputError(f"Options such as {self.option}-labels need {self.option} too.")
            return None
        hierarchy = knowledge.hierarchy if knowledge else None
        return read_set(
            self.source,
            labels=self.labels,
            label_column=self.label_column,
            split=self.split,
            groups=self.groups,
            multi_label=multi_label,
            meta=hierarchy if str(hierarchy).lower().endswith(".mat") else None,
        )


def _labelled(train: _Input, knowledge: Any, given: dict[str, Any], **more: _Input) -> Any:
    from dkt.classify.features import labelled_sets, shares_column

    first, others = train.read(knowledge, given["multi_label"]), {}
    for role, other in more.items():
        labelled_by = other.labels or other.source
        if labelled_by and shares_column(labelled_by, train.labels or train.source):
            other = replace(other, label_column=other.label_column or train.label_column)
        others[role] = other.read(knowledge, given["multi_label"])
    return labelled_sets(first, **given, **others)


def print_study(run: Path, *, tables: bool = False) -> None:
    """Print a run's verdict, and on request its `tables` and the methods that it had to skip."""
    from dkt.report.classify import run_verdict
    from dkt.report.runs import has_table, run_table

    verdict = run_verdict(run)
    print(replace(verdict, facts={**verdict.facts, "Report": Path("report.html")}).text(run))
    if tables:
        print_tables(run_table(run, "results"))
    if tables and has_table(run, "skipped"):
        print()
        for reason, methods in run_table(run, "skipped").groupby("reason", sort=False)["method"]:
            print(f"Skipped {', '.join(methods)}: {reason}.")


def _typed(context: typer.Context) -> "Typed":
    """Return the words of the command, but for those that say where its result goes and how."""
    typed: dict[str, list[str | Path]] = {}
    for parameter in context.command.params:
        name, source = str(parameter.name), context.get_parameter_source(str(parameter.name))
        if name in _NOT_REPEATED or not source or source.name != "COMMANDLINE":
            continue
        value, flag = context.params[name], parameter.opts[: parameter.param_type_name == "option"]
        if isinstance(value, bool):
            typed[name] = [*(flag if value else parameter.secondary_opts)]
        else:
            items = value if isinstance(value, list | tuple) else [value]
            typed[name] = [word for item in items for word in (*flag, _from_anywhere(name, item))]
    return typed


def _from_anywhere(name: str, value: object) -> str | Path:
    """Return a parameter's value such that it holds in any folder."""
    if isinstance(value, Path) or (name == "groups" and Path(str(value)).is_file()):
        return Path(str(value)).absolute()
    folder = Path(str(value).removeprefix("hf:"))
    return f"hf:{folder.absolute()}" if str(value)[:3] == "hf:" and folder.is_dir() else str(value)
