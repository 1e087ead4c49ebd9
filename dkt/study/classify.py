"""The classification study: features, a model of all classes, a zero-shot model, and results."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd

from dkt.classify.evaluation import covering, outcomes, result_table
from dkt.classify.features.extract import extract_features, plan_extraction, planned_blocks
from dkt.classify.features.sets import report_overlap
from dkt.classify.holdout import Names, draw_classes, list_names, withheld_classes
from dkt.classify.knowledge.names import match_names
from dkt.classify.knowledge.sources import Knowledge
from dkt.classify.model import Classifier
from dkt.classify.subsets import rows_to_test, subset
from dkt.classify.svm.settings import Training
from dkt.classify.training import Recipe, build_classifier, gather_facts, labelled_set
from dkt.cluster.plans import admit
from dkt.errors import InputError
from dkt.io.tables import write_table
from dkt.io.text import some
from dkt.report.classify import write_report
from dkt.study.classify_tables import write_tables
from dkt.study.runs import check_run, record_run

logger = logging.getLogger(__name__)

ALL_CLASSES, ZERO_SHOT = "all-classes", "zero-shot"


def run_classify_study(
    source: Any,
    out: str | Path,
    *,
    test: Any = None,
    val: Any = None,
    withhold: Names | int | None = None,
    new_classes: Names | None = None,
    knowledge: Knowledge | None = None,
    training: Training | None = None,
    preset: str = "default",
    transfer: bool = True,
    kind: str | None = None,
    encoder: str | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Run the whole study in the folder `out`, and return its results. The same call resumes.

    Parameters
    ----------
    test
        The set to measure on. By default a fifth of `source` is held out.
    new_classes
        Classes with no images at all. Unless `withhold` is given, known classes are withheld in
        their place, to estimate how well they will be recognised.

    The others are those of `train_classifier`.
    """
    recipe = Recipe.of(knowledge, training, preset, seed, transfer=transfer, overwrite=overwrite)
    run = Path(out).absolute()
    check_run(run, "classify", overwrite=overwrite)
    sets = {"train": labelled_set(source)}
    sets |= {name: labelled_set(s) for name, s in (("test", test), ("val", val)) if s is not None}
    classes = sets["train"].classes
    withheld, new = _unseen_classes(classes, withhold, new_classes, recipe)
    known = [name for name in classes if name not in withheld]

    features: dict[str, Any] = {"kind": kind, "encoder": encoder}
    places = {name: run / "features" / f"{name}.zarr" for name in ("train", "test", "val")}
    blocks = planned_blocks(sets["train"], **features)
    plans = plan_extraction(sets["train"], places["train"], **features)
    for name in sorted(sets.keys() - {"train"}):  # the last plan alone, since they fit no codebook
        plans += plan_extraction(sets[name], places[name], **features)[-1:]
    plans += recipe.plans(sets["train"], blocks, len(known))
    plans += recipe.plans(sets["train"], blocks, len(classes), rehearse=False) if withheld else []
    admit(run, *plans)
    settings = {name: _described(found) for name, found in sets.items()} | features
    settings |= {"withheld": withheld, "new classes": new, "preset": preset, "seed": seed}
    settings |= {name: _described(value) for name, value in vars(recipe.knowledge).items()}
    record_run(run, "classify", settings)

    work = run / "work"
    facts = (
        {ZERO_SHOT: gather_facts(recipe, known, withheld, work / "knowledge")} if withheld else {}
    )
    facts[ALL_CLASSES] = gather_facts(recipe, classes, new, work / "knowledge")
    if test is None:
        held, whole = rows_to_test(sets["train"], seed), sets["train"]
        logger.info("There is no --test, so %d of the labelled rows are held out.", held.sum())
        sets["train"] = subset(whole, ~held, places["train"])
        sets["test"] = subset(whole, held, places["test"])
    common: dict[str, Any] = {"seed": seed, "overwrite": overwrite}
    train = extract_features(
        sets["train"], places["train"], withhold=withheld, **features, **common
    )
    stores = {
        name: extract_features(sets[name], places[name], codebook=train.path, **common)
        for name in sorted(sets.keys() - {"train"})
    }
    report_overlap(train, stores["test"])

    models: dict[str, Classifier] = {}
    for name, its_facts in facts.items():
        logger.info("Training the %s model, on %d classes.", name, len(its_facts.known))
        tuning = models[ZERO_SHOT]._catalogue.tuning if models else None
        models[name] = build_classifier(
            *(train, its_facts, recipe, run / "models" / name, work / name),
            validation=stores.get("val"),
            tuning=tuning,
        )

    found = {}
    for name, store in stores.items():
        full = covering(models[ALL_CLASSES], store, knowledge, work / "knowledge")
        found[name] = outcomes(full, store, ["sharing"]) if withheld else outcomes(full, store)
        if withheld:
            found[name] += outcomes(models[ZERO_SHOT], store, ["zero-shot", "generalized"])
    splits = {"test": "holdout" if test is None else "test", "val": "val"}
    results = pd.concat([result_table(found[n], splits[n]) for n in found], ignore_index=True)

    chosen = {f"{name} model": _choices(model) for name, model in models.items()}
    record_run(run, "classify", settings | chosen)
    write_table(results, run / "results.csv")
    write_tables(
        run, models[ALL_CLASSES], models.get(ZERO_SHOT), found["test"], stores["test"], sets["test"]
    )
    write_report(run)
    return results


def _unseen_classes(
    classes: Sequence[str], withhold: Names | int | None, new_classes: Names | None, recipe: Recipe
) -> tuple[list[str], list[str]]:
    """Return the classes to withhold, and the new ones."""
    seed = recipe.training.seed
    withheld = withheld_classes(withhold, classes, seed)
    new = [] if new_classes is None else list_names(new_classes, "--new-classes")
    if (withheld or new) and not recipe.transfer:
        raise InputError("--no-transfer cannot recognise withheld or new classes. Omit one.")
    if trained := match_names(new, classes, "The training set"):
        raise InputError(
            f"--new-classes names {some(trained)}, but the training set has such images. "
            "Use --withhold to keep a class's images out."
        )
    if new and withhold is None and len(classes) >= 4:
        withheld = draw_classes(classes, max(2, min(len(new), len(classes) // 4)), seed)
        logger.info("To estimate the new classes' errors, these stand in: %s.", some(withheld))
    return withheld, new


def _described(value: Any) -> object:
    """Return what ``settings.json`` says of a set or a source of knowledge."""
    if isinstance(value, list | tuple):
        return list(map(str, value))
    if value is None or isinstance(value, str | Path):
        return value
    return getattr(value, "source", None) or getattr(value, "path", type(value).__name__)


def _choices(model: Classifier) -> dict[str, object]:
    tuning = asdict(model._catalogue.tuning)
    del tuning["handicaps"]
    return asdict(model.training) | {"balance": str(model.training.balance)} | tuning
