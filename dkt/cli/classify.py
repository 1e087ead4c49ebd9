"""`dkt classify`: the study, and its steps."""

import shlex
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dkt.cli import classify_options
from dkt.cli.classify_options import (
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
    Test,
    Val,
    Withhold,
)
from dkt.cli.options import Out, Overwrite, Seed, grouped, path_or_url, placed
from dkt.core.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

_TITLES = {
    "sharing": "Known classes: error in % (hierarchical error)",
    "zero-shot": "Zero-shot: error in % (hierarchical error)",
    "generalized": "Known and unseen classes together: accuracy in %",
}
_GENERALIZED = (
    "default",
    "baseline",
    "mentor",
    "all-nodes",
    "attributes:all",
    "direct:all",
    "combined",
)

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
    step = Study(sets, out, options, withhold=withhold, new_classes=new_classes)
    placement.run(step, lambda results: print_study(results, out))


@app.command()
@placed
def features(
    source: Set,
    *,
    out: Out,
    codebook: Annotated[
        Path | None, typer.Option(metavar="STORE|MODEL", help="Encode as this one was encoded.")
    ] = None,
    labels: Labels = None,
    label_column: LabelColumn = None,
    split: Split = None,
    groups: Groups = None,
    multi_label: MultiLabel = False,
    withhold: Withhold = None,
    kind: Kind = None,
    encoder: Encoder = None,
    image_size: ImageSize = None,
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
        seed=seed,
        overwrite=overwrite,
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
    knowledge: Any,
    options: Any,
    placement: Any,
) -> None:
    """Train a model, on every label. With a model as the SET, add --new-classes to a copy of it."""
    from dkt.classify.extend import Extend, is_model
    from dkt.classify.train import Train

    def show(model: Any) -> None:
        print(f"The model of {len({*model.classes, *model.new_classes}):,} classes is in {out}")
        if model.told != model.learnt and (caveat := model.method_set.tuning.caveat):
            print(caveat)
        print(_next_step(out))
        if len(errors := model.validation_error):
            print("\nThe SVMs' validation top-1 error (%), of the mean and the last weights")
            print(errors.round(1).to_string())
        _name_networks(out)

    options = replace(options, knowledge=knowledge)
    if is_model(source):
        step = Extend(source, out, options, new_classes, unused=(pool, val, withhold, labels))
        return placement.run(step, show)
    sets = _labelled(
        _Input("SET", source, labels, label_column, split, groups),
        knowledge,
        {"multi_label": multi_label, "new_classes": new_classes, "pool": pool},
        val=_Input("--val", val, val_labels, val_label_column, val_split),
    )
    return placement.run(Train.of(sets, out, options, withhold, new_classes), show)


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
    knowledge: Any,
    placement: Any,
) -> None:
    """Recognise each image of a set. New classes need no retraining, and are explained."""
    from dkt.classify.predict import Predict
    from dkt.io.labels import NO_LABELS

    def show(answers: Any) -> None:
        print(f"The answers for {answers['image'].nunique():,} images are in {out}")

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
    knowledge: Any,
    placement: Any,
) -> None:
    """Measure every method of a model on a labelled set, overall and for each class."""
    from dkt.classify.model import load_classifier
    from dkt.classify.predict import Evaluate

    def show(evaluation: Any) -> None:
        _print_results(evaluation.results, [*evaluation.verdict, _next_step(model)])
        print(f"Results: {out}")

    loaded = load_classifier(model)
    found = _Input("SET", source, labels, label_column, split).read(knowledge, loaded.multi_label)
    placement.run(Evaluate(loaded, found, out, knowledge=knowledge, overwrite=overwrite), show)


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
    labels: Path | None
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


def print_study(results: "pd.DataFrame", run: Path) -> None:
    """Print a run's verdict and results, what it had to skip, and where its files are."""
    from dkt.report.runs import has_table, run_table

    verdict = run_table(run, "verdict")["sentence"]
    _print_results(results, [*verdict, _next_step(run / "models" / "all-classes")])
    if has_table(run, "skipped"):
        table = run_table(run, "skipped")
        for reason, methods in table.groupby("reason", sort=False)["method"]:
            print(f"Skipped {', '.join(methods)}: {reason}.")
        print()
    print(f"Results: {run / 'results.csv'}\nReport:  {run / 'report.html'}")
    print(f"Models:  {', '.join(map(str, sorted(run.glob('models/[!.]*'))))}")
    _name_networks(run / "models" / "all-classes")


def _name_networks(model: Path) -> None:
    from dkt.io.output import store_attrs

    if store_attrs(model / "encoder").get("encoder") == "codebook":
        print("A pretrained network is far more accurate from few labels: add --encoder dinov2.")


def _next_step(model: Path) -> str:
    return f"Next: dkt classify predict {shlex.quote(str(model))} SET --out answers.csv"


def _print_results(results: "pd.DataFrame", verdict: Iterable[str]) -> None:
    """Print the verdict, and then a table for each split and setting, in the paper's form."""
    print(*verdict, sep="\n", end="\n\n")
    results = results[results["setting"].isin(_TITLES)]
    for (split, setting), rows in results.groupby(["split", "setting"], sort=False):
        print(f"{_TITLES[setting]}, on {rows['n'].max():,} {split} images")
        if "f1" in set(rows["metric"]):
            table = rows.pivot(index="method", columns="metric", values="value")
            print(table.rename_axis(index=None, columns=None).round(1).to_string(), end="\n\n")
            continue
        is_generalized = setting == "generalized"
        heads = ("seen", "unseen", "harmonic mean") if is_generalized else ("top 5", "top 1")
        print(_line("", heads))
        for (method, variant), own in rows.groupby(["method", "variant"], sort=False):
            values = dict(zip(own["metric"], own["value"], strict=True))
            name = method if variant == "default" else f"{method}, {variant}"
            if not is_generalized:
                print(_line(name, tuple(_error(values, top) for top in ("top5", "top1"))))
            elif method in _GENERALIZED:
                metrics = "seen-accuracy", "unseen-accuracy", "harmonic-mean"
                print(_line(name, tuple(f"{values[metric]:.1f}" for metric in metrics)))
        print()


def _error(values: dict[str, float], top: str) -> str:
    height = values.get(f"{top}-hierarchical")
    return f"{values[f'{top}-error']:.1f}" + ("" if height is None else f" ({height:.2f})")


def _line(name: str, cells: tuple[str, ...]) -> str:
    return f"  {name:30}" + "".join(f"{cell:>15}" for cell in cells)
