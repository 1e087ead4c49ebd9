"""The report of a detection run, and its figures.

A figure of one class is of `label`, by default the run's first. It draws on `ax`, or on new axes,
and returns them.
"""

from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from dkt.report.detect_files import FOLDER, write_files
from dkt.report.detect_run import DetectRun
from dkt.report.detect_scores import ALL_CLASSES, beyond_noise
from dkt.report.detect_tiles import (
    COLOURS,
    before_and_after,
    mined_boxes,
    templates,
    worst_pictures,
)
from dkt.report.detect_verdict import interval, study_verdict
from dkt.report.page import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, chart, finish, svg, write_page
from dkt.report.runs import Run, choose, has_table, run_table
from dkt.report.tiles import show_tiles
from dkt.report.verdict import short

_MOST_SECTIONS = 6
_COLOURS = {"mentor": GREEN, "baseline": GREY, "self-trained": ORANGE, "apprentice": BLUE}
_OVERLAPS = {"ap50": ("0.5", BLUE), "ap65": ("0.65", RED), "ap80": ("0.8", PURPLE)}
_BIN_EDGES = np.linspace(0.5, 1, 11)


def write_report(run: Run) -> Path:
    """Write ``report.html`` and its folder in a finished run, and return the page's path."""
    stored = DetectRun(run)
    write_files(stored)
    results, summary = stored.table("results"), stored.table("summary").set_index("class")
    table = stored.apprentice.join(summary)
    table.loc[ALL_CLASSES, ["labelled", "added"]] = summary[["labelled", "added"]].sum()
    table["number"] = pd.Series(range(len(summary)), summary.index)
    rows = [{"label": label, **row} for label, row in table.to_dict("index").items()]
    main = results[results["metric"] == ("ap50" if stored.labelled else "agreement50")]
    aps = main.query("variant == 'default'").pivot(index="class", columns="method", values="value")
    aps.loc[ALL_CLASSES] = aps.mean()
    gains = stored.scores.query("method == 'baseline' and variant == 'default'")
    gains = gains.set_index("class").to_dict("index")
    for row in rows:
        row["aps"], row["gain"] = aps.loc[row["label"]], gains.get(row["label"])
    return write_page(
        run,
        "detect.html",
        study_verdict(stored),
        omit=[] if "baseline" in aps else ["self training"],
        labelled=stored.labelled,
        words=stored.words,
        colours=COLOURS,
        files=FOLDER,
        training=svg(plot_training, run) if has_table(run, "training") else None,
        interval=interval,
        beyond_noise=beyond_noise,
        methods=[method for method in _COLOURS if method in aps],
        rows=rows if len(summary) > 1 else rows[:1],
        sections=[row | _section(stored, row["label"]) for row in rows[:-1][:_MOST_SECTIONS]],
    )


def plot_precision_recall(run: Run, label: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Plot each model's precision against its recall, at an overlap of 0.5."""
    label, table = _of_class(run, "precision_recall", label)
    ax = chart(ax, f"Precision and recall: {short(label)}", "Recall (%)", "Precision (%)")
    for rows, style in _by_model(table):
        ax.plot(rows["recall"], rows["precision"], **style)
    ax.set(xlim=(0, 101), ylim=(0, 102))
    return finish(ax, "Nothing was detected")


def plot_boxes_added(run: Run, label: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Plot AP against the number of the mentor's boxes added, surest first (Figure 5)."""
    label, table = _of_class(run, "boxes_added", label)
    labelled = "ap50" in set(table["metric"])
    measure = "AP (%)" if labelled else "Agreement with the mentor (%)"
    ax = chart(ax, f"What more boxes bring: {short(label)}", "Boxes added, surest first", measure)
    metrics = _OVERLAPS if labelled else {"agreement50": _OVERLAPS["ap50"]}
    for metric, (overlap, colour) in metrics.items():
        rows = table[table["metric"] == metric].sort_values("added")
        ax.plot(rows["added"], rows["value"], "o-", color=colour, label=f"overlap {overlap}")
    most = max(table["added"].max(), 1)
    ax.set(xlim=(-0.03 * most, 1.03 * most), ylim=(0, 1.15 * ax.get_ylim()[1]))
    ax.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    return finish(ax, "Nothing was measured")


def plot_overlaps(run: Run, label: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Plot how well each model's true detections overlap the true boxes (Figure 4)."""
    label, table = _of_class(run, "overlaps", label)
    axis_labels = "Intersection over union", "Share of true detections (%)"
    ax = chart(ax, f"How well boxes fit: {short(label)}", *axis_labels)
    for rows, style in _by_model(table):
        shares = 100 * np.histogram(rows["overlap"], _BIN_EDGES)[0] / len(rows)
        style["label"] += f", mean {rows['overlap'].mean():.2f}"
        ax.plot((_BIN_EDGES[1:] + _BIN_EDGES[:-1]) / 2, shares, marker=".", **style)
    ax.set(xlim=(0.5, 1), ylim=(0, 1.35 * ax.get_ylim()[1]))
    return finish(ax, "No detection was true")


def plot_training(run: Run, *, ax: Axes | None = None) -> Axes:
    """Plot a neural apprentice's loss by epoch, and its AP on the held-out training pictures."""
    table = run_table(run, "training")
    ax = chart(ax, "Learning curve", "Epoch", "Training loss")
    lines = ax.plot(table["epoch"], table["loss"], color=GREY, label="loss")
    ax.set_ylim(0)
    ax.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    if len(held_out := table.dropna(subset="held_out_ap")):
        right = ax.twinx()
        right.set(ylabel="Held-out AP (%)", ylim=(0, 102))
        right.spines["top"].set_visible(False)
        points = held_out["epoch"], held_out["held_out_ap"]
        lines += right.plot(*points, ".-", color=BLUE, label="held-out AP")
    ax.legend(handles=lines, loc="center right", fontsize=9, framealpha=0.85, edgecolor="none")
    return ax


def plot_templates(run: Run, label: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Show the edges that the baseline's and the apprentice's templates look for."""
    label = _class(run, label)
    return show_tiles(ax, f"Learnt templates: {short(label)}", templates(run, label), columns=6)


def plot_mined_boxes(run: Run, label: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Show an even sample of the added boxes, from the surest to the most doubtful."""
    label = _class(run, label)
    tiles = list(mined_boxes(DetectRun(run), label).values())
    return show_tiles(ax, f"Mined boxes: {short(label)}", tiles, columns=8)


def plot_before_after(run: Run, label: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Show test pictures with the baseline's boxes, and below with the apprentice's (Figure 2).

    Without a baseline, the first row has the mentor's.
    """
    label = _class(run, label)
    rows = before_and_after(DetectRun(run), label)
    tiles = [
        tile._replace(caption=f"{method}\n{tile.caption}")
        for method in rows
        for tile in rows[method]
    ]
    return show_tiles(ax, f"Before and after: {short(label)}", tiles, len(rows["apprentice"]))


def _section(stored: DetectRun, label: str) -> dict[str, Any]:
    run, results, conditions = stored.folder, stored.table("results"), stored.table("conditions")
    own = results[results["class"] == label]
    models = [
        {"method": method, "variant": variant, **rows.set_index("metric")["value"]}
        for (method, variant), rows in own.groupby(["method", "variant"], sort=False)
    ]
    conditions = conditions[conditions["class"] == label]
    # dkt 0.1 gave advice in a second sentence, whatever the noise.
    findings = conditions["finding"].str.replace(r"\. .*", ".", regex=True)
    sizes = _of_class(run, "boxes_added", label)[1]["added"]
    has_baseline = label in stored.store("baseline").thresholds
    return {
        "models": models,
        "conditions": conditions.assign(finding=findings).to_dict("records"),
        "precision_recall": svg(plot_precision_recall, run, label),
        "boxes_added": svg(plot_boxes_added, run, label) if sizes.nunique() > 1 else None,
        "overlaps": svg(plot_overlaps, run, label),
        "templates": templates(run, label),
        "mined": mined_boxes(stored, label),
        "worst": worst_pictures(stored, label),
        "compared": before_and_after(stored, label) if has_baseline else {},
    }


def _class(run: Run, label: str | None) -> str:
    return choose(label, run_table(run, "summary")["class"])


def _of_class(run: Run, name: str, label: str | None) -> tuple[str, pd.DataFrame]:
    label, table = _class(run, label), run_table(run, name)
    return label, table[table["class"] == label]


def _by_model(table: pd.DataFrame) -> Iterator[tuple[pd.DataFrame, dict]]:
    """Yield each model's rows and the look of its line. Further variants are broken lines."""
    variants = dict.fromkeys(["default", *table["variant"]])
    dashes = dict(zip(variants, cycle(("-", "--", ":", "-.")), strict=False))
    for (method, variant), rows in table.groupby(["method", "variant"], sort=False):
        name = method if variant == "default" else f"{method} ({variant})"
        yield rows, {"label": name, "color": _COLOURS[method], "linestyle": dashes[variant]}
