"""The report of a classification run, and its figures.

Each figure draws on `ax`, or on new axes, and returns them.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from dkt.core.text import some
from dkt.report.answers import (
    IN_MATRIX,
    answered,
    confusions,
    draw_answered,
    draw_confusions,
    packed,
    read_answers,
    readable_names,
    shown_names,
    thumbnails,
)
from dkt.report.page import BLUE, INK, ORANGE, chart, finish, literal, svg, write_page
from dkt.report.runs import Run, choose, has_table, run_table
from dkt.report.tiles import Tile, show_tiles
from dkt.report.verdict import Verdict, short
from dkt.store.runs import read_record

EXTREMES = 8
"""How many of the best classes are shown, and of the worst."""
_MODELS = {"sharing": ("all classes", BLUE), "zero-shot": ("known classes only", ORANGE)}
_MISTAKES, _UNSEEN_PHOTOS = 96, 320  # the thumbnails that a page holds at most
_SOURCES = {
    "table": "your table",
    "esa": "explicit semantic analysis",
    "holonyms": "part-of phrases",
    "web": "co-occurrence in text",
    "image": "co-occurrence in captions",
    "snippets": "text snippets",
    "all": "all sources",
}
_FAMILIES = {"attributes": "Attributes", "direct": "Direct similarity"}
# In the order of the paper's Tables 3 and 4.
_METHODS = {
    "default": ("The model", "what predict uses"),
    "baseline": ("The model", "without the pool"),
    "mentor": ("The model", "its mentor, from the names alone"),
    "head": ("One-vs-all", "a discriminant of all classes"),
    "one-vs-all": ("One-vs-all", "a classifier for each class"),
    "leaf-nodes": ("Hierarchical", "leaf nodes"),
    "inner-nodes": ("Hierarchical", "inner nodes"),
    "all-nodes": ("Hierarchical", "all nodes"),
    "cost-sensitive": ("Hierarchical", "leaf nodes, cost-sensitive"),
    "stacking-nodes": ("Hierarchical", "stacking, all nodes"),
    **{f"attributes:{key}": ("Attributes", words) for key, words in _SOURCES.items()},
    "regression:table": ("Attributes", "regression on your table"),
    "stacking-attributes": ("Attributes", "stacking, all attributes"),
    **{f"direct:{key}": ("Direct similarity", words) for key, words in _SOURCES.items()},
    "combined": ("Combined", "all kinds of knowledge"),
}
_SETTINGS = ("sharing", "zero-shot", "generalized")


def write_report(run: Run) -> Path:
    """Write ``report.html`` in the folder of a finished run, and return its path."""
    results, classes, names = run_table(run, "results"), _rows(run, "classes"), readable_names(run)
    differences = {
        (row["setting"], row["method"], row["variant"]): row["difference"]
        for row in _rows(run, "accuracy")
        if row["setting"] != "generalized"  # whose table has no share of right answers
    }
    settings = []
    for setting in (name for name in _SETTINGS if name in set(results["setting"])):
        own = [row for row in classes if row["setting"] == setting]
        splits = results[results["setting"] == setting].groupby("split")
        height = 1.2 + 0.2 * min(len(own), 2 * EXTREMES)
        settings.append(
            {
                "name": setting,
                "tables": [_paper_table(rows, differences) for _, rows in splits],
                "classes": len(own),
                "method": own[0]["method"] if own else None,
                "intervals": bool(own) and "low" in own[0],
                "chart": svg(plot_class_accuracy, run, setting, height=height) if own else None,
            }
        )
    withheld = read_record(Path(run))["settings"].get("withheld")
    return write_page(
        run,
        "classify.html",
        run_verdict(run),
        answers=_answers(run, names) if has_table(run, "answers") else None,
        settings=settings,
        skipped=_rows(run, "skipped"),
        learning=svg(plot_learning_curves, run) if has_table(run, "learning") else None,
        unseen=_unseen_classes(run, classes, names),
        unseen_model="zero-shot" if withheld else "all-classes",
    )


def run_verdict(run: Run) -> Verdict:
    """Return a run's verdict. One that kept no answers has only its results to go by."""
    if (file := Path(run, "tables", "verdict.json")).is_file():
        return Verdict.load(file)
    errors = run_table(run, "results").query("metric == 'top1-error'")
    first = errors.iloc[errors["method"].isin(["default", "one-vs-all", "combined"]).argmax()]
    photos = "test photos" + " of unseen classes" * (first["setting"] == "zero-shot")
    return Verdict(
        f"The model is right on {100 - first['value']:.1f}% of {first['n']:,} {photos}.",
        {"Model": Path("models/all-classes")},
        [row["sentence"] for row in _rows(run, "verdict")],
        "This run kept no answers. Repeat its command for an interval, and to see its mistakes.",
    )


def _answers(run: Run, names: Mapping[str, str]) -> dict[str, Any]:
    """Describe the answers of the setting with the most photos."""
    answers = read_answers(run)
    setting, wrong = answers["setting"].iloc[0], answers[~answers["right"]]
    pairs = confusions(answers).head(IN_MATRIX)
    pairs[["label", "class"]] = pairs[["label", "class"]].map(lambda name: names.get(name, name))
    return {
        "setting": setting,
        "count": len(answers),
        "wrong": len(wrong),
        "matrix": svg(draw_confusions, answers, names, height=4.2),
        "pairs": pairs.to_dict("records"),
        "mistakes": _photos(wrong.nlargest(_MISTAKES, "probability"), names),
        "curve": svg(draw_answered, answers),
        "thresholds": answered(answers).to_dict("records"),
        "packed": packed(answers, names),
    }


def _photos(answers: pd.DataFrame, names: Mapping[str, str]) -> list[dict[str, Any]]:
    """Describe each answer whose photo can still be read. Without `right`, it is only a rank."""
    pictures = thumbnails(answers["file"])
    return [
        row
        | {"rgb": pictures[row["file"]]}
        | {"truth": names.get(row["label"], row["label"]), "right": row.get("right")}
        | {"given": names.get(row["class"], row["class"]) if "right" in row else None}
        for row in answers.to_dict("records")
        if row["file"] in pictures
    ]


def _ranked(run: Run) -> pd.DataFrame:
    """Return the photos at the top of each unseen class, with the answers to them if kept."""
    ranked = run_table(run, "ranked").sort_values("rank", kind="stable")
    ranked["file"] = ranked["image"]
    if "name" not in ranked:
        return ranked
    return ranked.assign(
        image=shown_names(ranked["name"]), right=ranked["class"] == ranked["label"]
    )


def _rows(run: Run, name: str) -> list[dict[str, Any]]:
    return run_table(run, name).to_dict("records") if has_table(run, name) else []


def _describe(method: str) -> tuple[str, str]:
    """Return a method's family, and its name there."""
    family, _, source = method.partition(":")
    return _METHODS.get(method) or (_FAMILIES.get(family, "Other"), source or method)


def _paper_table(results: pd.DataFrame, differences: Mapping[tuple, str]) -> dict[str, Any]:
    """Arrange the results of one setting and split with a row a method, grouped by family."""
    values = results.pivot(index=["method", "variant"], columns="metric", values="value")
    setting, split = results[["setting", "split"]].iloc[0]
    order = {method: place for place, method in enumerate(_METHODS)}
    families: dict[str, list[dict[str, Any]]] = {}
    for method, variant in sorted(
        values.index, key=lambda key: (order.get(key[0], len(order)), key[1] != "default")
    ):
        family, words = _describe(method)
        row = {"method": method, "variant": variant, "words": words}
        row["difference"] = differences.get((setting, method, variant), "")
        families.setdefault(family, []).append(row | values.loc[method, variant].to_dict())
    return {
        "split": split,
        "n": results["n"].max(),
        "variants": set(results["variant"]),
        "families": families,
        "metrics": set(values),
        "tested": split != "val" and len(values) > 1 and (setting, *values.index[0]) in differences,
    }


def _unseen_classes(
    run: Run, classes: list[dict[str, Any]], names: Mapping[str, str]
) -> list[dict[str, Any]]:
    """Describe each class that had no training image, those recognised best first."""
    rows = {(row["setting"], row["class"]): row for row in classes}
    items: dict[str, dict[str, list[str]]] = {c: {} for s, c in rows if s == "zero-shot"}
    for row in _rows(run, "knowledge"):
        source = (
            "Hierarchy" if row["source"] == "hierarchy" else ": ".join(_describe(row["source"]))
        )
        items.setdefault(row["class"], {}).setdefault(source, []).append(row["item"])
    ranked = _ranked(run) if has_table(run, "ranked") else pd.DataFrame(columns=["class", "file"])
    photos: dict[str, list[dict[str, Any]]] = {name: [] for name in ranked["class"]}
    for photo in _photos(ranked.head(_UNSEEN_PHOTOS), names):
        photos[photo["class"]].append(photo)
    found: list[dict[str, Any]] = [
        {
            "id": name,
            "name": names.get(name, name),
            "accuracy": {
                s: rows[s, name] for s in ("generalized", "zero-shot") if (s, name) in rows
            },
            "photos": photos.get(name, []),
            "knowledge": {
                source: some(words, limit=8) for source, words in items.get(name, {}).items()
            },
        }
        for name in items | photos
    ]
    return sorted(found, key=lambda each: [-row["accuracy"] for row in each["accuracy"].values()])


def plot_learning_curves(run: Run, *, ax: Axes | None = None) -> Axes:
    """Plot the error on held-out rows after each epoch, for the averaged and the last weights."""
    ax = chart(ax, "Learning curves", "Epoch", "Top-1 error on held-out rows (%)")
    for (setting, weights), curve in run_table(run, "learning").groupby(["setting", "weights"]):
        model, colour = _MODELS[setting]
        style, words = ("o-", "averaged") if weights == "mean" else (".:", "last")
        label = f"{model}, {words} weights"
        ax.plot(curve["epoch"], curve["error"], style, color=colour, label=label, markersize=4)
    low, high = ax.get_ylim()
    ax.set_ylim(max(low, 0), low + 1.5 * max(high - low, 1))  # the top third is for the legend
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return finish(ax, "No rows were held out")


def plot_class_accuracy(run: Run, setting: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Plot the best and worst classes of a setting: sharing, zero-shot or generalized."""
    table = run_table(run, "classes")
    setting = choose(setting, table["setting"], "setting")
    table = table[table["setting"] == setting].sort_values("accuracy", ascending=False)
    best = min(EXTREMES, (len(table) + 1) // 2)
    shown = pd.concat([table[:best], table[best:].tail(EXTREMES)])
    is_cut = len(shown) < len(table)
    title = f"Best and worst of {len(table):,} classes" if is_cut else "Each class"
    ax = chart(ax, title, "Top-1 accuracy (%)")
    places = [place + (is_cut and place >= best) / 2 for place in range(len(shown))]
    ax.barh(places, shown["accuracy"], color=BLUE, alpha=0.7)
    if "low" in shown:
        ax.hlines(places, shown["low"], shown["high"], color=INK, linewidth=0.8)
    for place, accuracy in zip(places, shown["accuracy"], strict=True):
        ax.text(108, place, f"{accuracy:.0f}", ha="right", va="center", size=8.5)
    ax.set_yticks(places, [literal(short(name)) for name in shown["name"]], size=8.5)
    ax.set(xlim=(0, 108), ylim=(places[-1] + 0.7, -0.7))
    ax.grid(visible=False, axis="y")
    return ax


def plot_top_images(run: Run, label: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Show the test images most surely taken for an unseen class, with their true classes."""
    ranked, names = _ranked(run), readable_names(run)
    unseen = [row["class"] for row in _rows(run, "classes") if row["setting"] == "zero-shot"]
    unseen = [*sorted(set(ranked["class"])), *unseen]
    ids = {names.get(name, name): name for name in unseen}
    label = choose(ids.get(label or "", label), unseen, "unseen class")
    photos = _photos(ranked[ranked["class"] == label], names)
    tiles = [Tile(photo["rgb"], short(photo["truth"]), photo["right"]) for photo in photos]
    return show_tiles(ax, f"Ranked highest for {names.get(label, label)}", tiles, columns=8)
