"""The report of a classification run, and its figures.

Each figure draws on `ax`, or on new axes, and returns them.
"""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from dkt.core.errors import InputError
from dkt.core.text import some
from dkt.io.images import find_images, read_image
from dkt.io.paths import FileRef
from dkt.report.page import BLUE, ORANGE, RED, chart, finish, literal, svg, write_page
from dkt.report.runs import Run, choose, has_table, run_table
from dkt.report.tiles import Tile, resized, show_tiles

EXTREMES = 8
"""How many of the best classes are shown, and of the worst."""
_MODELS = {"sharing": ("all classes", BLUE), "zero-shot": ("known classes only", ORANGE)}
_THUMBNAIL = 128
_LONGEST_NAME = 24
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
    results = run_table(run, "results")
    classes = _rows(run, "classes")
    settings = []
    for setting in (name for name in _SETTINGS if name in set(results["setting"])):
        own = [row for row in classes if row["setting"] == setting]
        splits = results[results["setting"] == setting].groupby("split")
        height = 1.2 + 0.2 * min(len(own), 2 * EXTREMES)
        settings.append(
            {
                "name": setting,
                "tables": [_paper_table(rows) for _, rows in splits],
                "classes": len(own),
                "method": own[0]["method"] if own else None,
                "chart": svg(plot_class_accuracy, run, setting, height=height) if own else None,
            }
        )
    return write_page(
        run,
        "classify.html",
        sentences=[row["sentence"] for row in _rows(run, "verdict")],
        settings=settings,
        skipped=_rows(run, "skipped"),
        learning=svg(plot_learning_curves, run) if has_table(run, "learning") else None,
        unseen=_unseen_classes(run, classes),
    )


def _rows(run: Run, name: str) -> list[dict[str, Any]]:
    return run_table(run, name).to_dict("records") if has_table(run, name) else []


def _describe(method: str) -> tuple[str, str]:
    """Return a method's family, and its name there."""
    family, _, source = method.partition(":")
    return _METHODS.get(method) or (_FAMILIES.get(family, "Other"), source or method)


def _paper_table(results: pd.DataFrame) -> dict[str, Any]:
    """Arrange the results of one setting and split with a row a method, grouped by family."""
    values = results.pivot(index=["method", "variant"], columns="metric", values="value")
    order = {method: place for place, method in enumerate(_METHODS)}
    families: dict[str, list[dict[str, Any]]] = {}
    for method, variant in sorted(
        values.index, key=lambda key: (order.get(key[0], len(order)), key[1] != "default")
    ):
        family, words = _describe(method)
        row = {"method": method, "variant": variant, "words": words}
        families.setdefault(family, []).append(row | values.loc[method, variant].to_dict())
    best = {name: (v.min() if name.startswith("top") else v.max()) for name, v in values.items()}
    return {
        "split": results["split"].iloc[0],
        "n": results["n"].max(),
        "variants": set(results["variant"]),
        "families": families,
        "best": best,
    }


def _unseen_classes(run: Run, classes: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Describe each class that had no training image, those recognised best first."""
    names = readable_names(run)
    accuracy = {row["class"]: row["accuracy"] for row in classes if row["setting"] == "zero-shot"}
    tiles = top_images(run_table(run, "ranked"), names) if has_table(run, "ranked") else {}
    items: dict[str, dict[str, list[str]]] = {name: {} for name in accuracy}
    for row in _rows(run, "knowledge"):
        source = (
            "Hierarchy" if row["source"] == "hierarchy" else ": ".join(_describe(row["source"]))
        )
        items.setdefault(row["class"], {}).setdefault(source, []).append(row["item"])
    return [
        {
            "id": name,
            "name": names.get(name, name),
            "accuracy": accuracy.get(name),
            "tiles": tiles.get(name, []),
            "knowledge": {source: some(words, limit=8) for source, words in items[name].items()},
        }
        for name in sorted(items, key=lambda name: -accuracy.get(name, 101))
    ]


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
    ax = chart(ax, f"Best and worst of {len(table):,} classes", "Top-1 accuracy (%)")
    places = [place + (place >= best) / 2 for place in range(len(shown))]
    colours = [BLUE] * best + [RED] * (len(shown) - best)
    ax.bar_label(ax.barh(places, shown["accuracy"], color=colours), fmt="%.0f", padding=3, size=8)
    ax.set_yticks(places, [literal(_short(name)) for name in shown["name"]], size=8.5)
    ax.set(xlim=(0, 108), ylim=(places[-1] + 0.7, -0.7))
    ax.grid(visible=False, axis="y")
    return ax


def plot_top_images(run: Run, label: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Show the test images that score highest for an unseen class, with their true classes."""
    ranked, names = run_table(run, "ranked"), readable_names(run)
    ids = {names.get(name, name): name for name in ranked["class"]}
    label = choose(ids.get(label or "", label), ranked["class"], "unseen class")
    tiles = top_images(ranked[ranked["class"] == label], names)[label]
    return show_tiles(ax, f"Ranked highest for {names.get(label, label)}", tiles, columns=8)


def readable_names(run: Run) -> dict[str, str]:
    """Return the usual word for each class that is named by an id."""
    if not has_table(run, "names"):
        return {}
    return run_table(run, "names").set_index("class")["name"].to_dict()


def top_images(ranked: pd.DataFrame, names: dict[str, str]) -> dict[str, list[Tile]]:
    """Return each class's ranked images, leaving out those that can no longer be read."""
    members = _tar_members(ranked["image"])
    tiles: dict[str, list[Tile]] = {name: [] for name in ranked["class"]}
    for name, image, truth in ranked.sort_values("rank")[["class", "image", "label"]].to_numpy():
        with suppress(InputError):
            rgb = read_image(members.get(image, image), at_least=_THUMBNAIL)
            side = min(rgb.shape[:2])
            top, left = ((length - side) // 2 for length in rgb.shape[:2])
            square = resized(rgb[top : top + side, left : left + side], min(1, _THUMBNAIL / side))
            tiles[name].append(Tile(square, _short(names.get(truth, truth)), truth == name))
    return tiles


def _tar_members(images: Iterable[str]) -> dict[str, FileRef]:
    """Return the images that are named like ``class.tar/1.jpg``."""
    ends = ((image, image.lower().rfind(".tar/")) for image in images)
    members: dict[str, FileRef] = {}
    for archive in {image[: end + len(".tar")] for image, end in ends if end > 0}:
        with suppress(InputError):
            members |= {str(member): member for member in find_images(archive).values()}
    return members


def _short(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…"
