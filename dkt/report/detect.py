"""The report of a detection run."""

from pathlib import Path
from typing import Any

import pandas as pd

from dkt.report.detect_figures import plot_boxes_added, plot_overlaps, plot_precision_recall
from dkt.report.detect_tiles import before_and_after, mined_boxes, templates
from dkt.report.page import svg, write_page
from dkt.report.runs import Run, run_table

_METHODS = ["mentor", "baseline", "self-trained", "apprentice"]


def write_report(run: Run) -> Path:
    """Write ``report.html`` in the folder of a finished run, and return its path."""
    results, summary = run_table(run, "results"), run_table(run, "summary").set_index("class")
    labelled = "ap50" in set(results["metric"])
    main = results[results["metric"] == ("ap50" if labelled else "agreement50")]
    scores = main[main["variant"] == "default"].pivot(
        index="class", columns="method", values="value"
    )
    table = summary.join(scores.reindex(columns=_METHODS))
    table["gain"] = table["apprentice"] - table["baseline"]
    speeds = run_table(run, "speed").pivot(index="class", columns="method", values="milliseconds")
    table = table.join(speeds.reindex(columns=["mentor", "apprentice"]).add_suffix("_time"))
    return write_page(
        run,
        "detect.html",
        labelled=labelled,
        methods=[method for method in _METHODS if method in scores],
        split=results["split"].iloc[0],
        mean=table.mean(),
        classes=[_section(run, label, row, results) for label, row in table.iterrows()],
    )


def _section(run: Run, label: str, row: pd.Series, results: pd.DataFrame) -> dict[str, Any]:
    conditions = run_table(run, "conditions")
    own = results[results["class"] == label]
    models = [
        {"method": method, "variant": variant, **rows.set_index("metric")["value"]}
        for (method, variant), rows in own.groupby(["method", "variant"], sort=False)
    ]
    return row.to_dict() | {
        "label": label,
        "n": own["n"].iloc[0],
        "models": models,
        "conditions": conditions[conditions["class"] == label].to_dict("records"),
        "precision_recall": svg(plot_precision_recall, run, label),
        "boxes_added": svg(plot_boxes_added, run, label),
        "overlaps": svg(plot_overlaps, run, label),
        "templates": templates(run, label),
        "mined": mined_boxes(run, label),
        "compared": before_and_after(run, label),
    }
