"""Classification results as the terminal shows them."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

_TITLES = {
    "sharing": "Known classes: error in % (hierarchical error)",
    "zero-shot": "Zero-shot: error in % (hierarchical error)",
    "generalized": "Known and unseen classes together: accuracy in %",
}
_GENERALIZED = ("all-nodes", "attributes:all", "direct:all", "combined")


def print_study(results: "pd.DataFrame", run: Path) -> None:
    """Print a run's results, what it had to skip, and where its files are."""
    from dkt.io.tables import read_table

    print_results(results)
    if (skipped := run / "tables" / "skipped.csv").exists():
        table = read_table(skipped, {"method": (), "reason": ()})
        for reason, methods in table.groupby("reason", sort=False)["method"]:
            print(f"Skipped {', '.join(methods)}: {reason}.")
        print()
    print(f"Results: {run / 'results.csv'}\nReport:  {run / 'report.html'}")
    print(f"Models:  {', '.join(map(str, sorted(run.glob('models/[!.]*'))))}")


def print_results(results: "pd.DataFrame") -> None:
    """Print a table for each split and setting, in the paper's form."""
    for (split, setting), rows in results.groupby(["split", "setting"], sort=False):
        print(f"{_TITLES[setting]}, on {rows['n'].max():,} {split} images")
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
