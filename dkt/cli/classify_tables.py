"""The papers' comparison tables, for the terminal."""

from typing import TYPE_CHECKING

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


def print_tables(results: "pd.DataFrame") -> None:
    """Print a table for each split and setting, in the paper's form."""
    results = results[results["setting"].isin(_TITLES)]
    for (split, setting), rows in results.groupby(["split", "setting"], sort=False):
        print(f"\n{_TITLES[setting]}, on {rows['n'].max():,} {split} images")
        if "f1" in set(rows["metric"]):
            table = rows.pivot(index="method", columns="metric", values="value")
            print(table.rename_axis(index=None, columns=None).round(1).to_string())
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


def _error(values: dict[str, float], top: str) -> str:
    height = values.get(f"{top}-hierarchical")
    return f"{values[f'{top}-error']:.1f}" + ("" if height is None else f" ({height:.2f})")


def _line(name: str, cells: tuple[str, ...]) -> str:
    return f"  {name:30}" + "".join(f"{cell:>15}" for cell in cells)
