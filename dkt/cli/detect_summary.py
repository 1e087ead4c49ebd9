"""What the commands of `dkt detect` print at their end."""

from pathlib import Path
from typing import TYPE_CHECKING

from dkt.core.text import safe_name

if TYPE_CHECKING:
    import pandas as pd

_HEADS = {"ap50": "AP at 0.5", "ap65": "at 0.65", "ap80": "at 0.8", "agreement50": "agreement"}


def print_study(results: "pd.DataFrame", run: Path) -> None:
    """Print each class's verdict and conditions, how to use the models, and then the results."""
    from dkt.report.runs import run_table, split_sentences

    conditions, speed = run_table(run, "conditions"), run_table(run, "speed")
    for label, rows in results.query("variant == 'default'").groupby("class", sort=False):
        print(f"{label}: {_verdict(rows)}")
        for row in conditions[conditions["class"] == label].itertuples():
            print(f"  {row.condition}: {row.verdict}. {row.finding}")
        times = speed[speed["class"] == label].set_index("method")["milliseconds"]
        line = f"  A picture takes the apprentice {times['apprentice']:,.0f} ms"
        if "mentor" in times:
            ratio = times["mentor"] / max(times["apprentice"], 0.01)
            line += f" and the mentor {times['mentor']:,.0f} ms, {ratio:.1f} times as long"
        print(f"{line}.\n")
    for sentence in split_sentences(run):
        print(sentence)
    print(f"Next: dkt detect predict {run / 'models/apprentice'} PICTURES --out found.csv\n")
    print_results(results)
    print(f"Results: {run / 'results.csv'}\nReport:  {run / 'report.html'}")
    models = (run / "models/apprentice" / safe_name(label) for label in results["class"].unique())
    print(f"Models:  {', '.join(map(str, models))}")


def print_evaluation(results: "pd.DataFrame") -> None:
    """Print the mean average precision of detections, and then the results."""
    ap = results.query("metric == 'ap50'")["value"].dropna()
    over = f", as the mean of {len(ap)} classes" if len(ap) > 1 else ""
    print(f"The detections reach {ap.mean():.1f} AP at an overlap of 0.5{over}.\n")
    print_results(results)


def print_results(results: "pd.DataFrame") -> None:
    """Print each class's average precisions, and their means over several classes."""
    metrics = [metric for metric in _HEADS if metric in set(results["metric"])]
    sections = [
        (f"{label}: {rows['n'].iloc[0]:,} {rows['split'].iloc[0]} boxes", rows)
        for label, rows in results.groupby("class", sort=False)
    ]
    if len(sections) > 1:
        sections.append((f"mean of {len(sections)} classes", results))
    for title, rows in sections:
        print(f"{title:32}" + "".join(f"{_HEADS[metric]:>11}" for metric in metrics))
        for (method, variant), own in rows.groupby(["method", "variant"], sort=False):
            values = own.groupby("metric")["value"].mean().dropna()
            cells = (f"{values[metric]:.1f}" if metric in values else "" for metric in metrics)
            name = method if variant == "default" else f"{method}, {variant}"
            print(f"  {name:30}{''.join(f'{cell:>11}' for cell in cells)}".rstrip())
        print()


def _verdict(rows: "pd.DataFrame") -> str:
    values = rows.dropna(subset="value").set_index(["metric", "method"])["value"]
    if ("ap50", "apprentice") in values:
        ap = values["ap50"]
        rivals = [f"the {name} {ap[name]:.1f}" for name in ("baseline", "mentor") if name in ap]
        return ", ".join([f"the apprentice reaches {ap['apprentice']:.1f} AP", *rivals]) + "."
    if ("agreement50", "apprentice") in values:
        agreement = values["agreement50", "apprentice"]
        return f"the apprentice reaches {agreement:.1f} AP, with the mentor's boxes as the truth."
    return "the test pictures hold none, so the apprentice could not be measured."
