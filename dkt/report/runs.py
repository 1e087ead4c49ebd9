"""Reading the tables of a finished run."""

import os
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from dkt.core.errors import InputError
from dkt.core.text import choices, fold
from dkt.io.cells import as_written
from dkt.store.runs import read_record

Run = str | os.PathLike[str]
"""The folder that a study wrote."""

# A class may be named 007 or NA.
_TEXT = dict.fromkeys(("class", "name", "label", "item", "image", "file"), as_written)


def has_table(run: Run, name: str) -> bool:
    """Whether a run has ``tables/NAME.csv``."""
    return _path(run, name).is_file()


def run_table(run: Run, name: str) -> pd.DataFrame:
    """Return ``results.csv`` or ``tables/NAME.csv``."""
    read_record(Path(run))  # refuses the run of a later dkt
    if not has_table(run, name):
        raise InputError(
            f"{_path(run, name)} does not exist. Give the folder of a finished run that has it."
        )
    table = pd.read_csv(_path(run, name), converters=_TEXT, keep_default_na=False, na_values=[""])
    texts = {name: table[name].astype(object).fillna("") for name in _TEXT if name in table}
    return table.assign(**texts)


def split_sentences(run: Run) -> list[str]:
    """Return what a detection run says of the pictures that it kept together or left out."""
    return run_table(run, "splits")["sentence"].tolist() if has_table(run, "splits") else []


def choose(wanted: str | None, names: Iterable[str], noun: str = "class") -> str:
    """Return the one of `names` that is `wanted`, in any case, or the first if none is."""
    known = list(dict.fromkeys(names))
    if wanted in known:
        return str(wanted)
    for name in known:
        if wanted is None or fold(name) == fold(wanted):
            return name
    raise InputError(f"The run has no {noun} {wanted!r}. It has: {choices(wanted or '', known)}.")


def _path(run: Run, name: str) -> Path:
    return Path(run, "results.csv" if name == "results" else f"tables/{name}.csv")
