"""All that is known of a model's classes besides their images, in a form that a model can keep."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from dkt.classify.knowledge.hierarchy import Hierarchy
from dkt.classify.knowledge.senses import describe_senses

TEXT_OPTIONS = ("corpus", "captions", "wordnet")


@dataclass(frozen=True, eq=False, repr=False)
class Facts:
    """What `Knowledge.gather` found. NaN marks what a source cannot reach.

    Attributes
    ----------
    known, classes
        The classes with training images; and those followed by the classes without.
    senses
        The WordNet synset of each class that has one.
    attributes
        For each source, ``float32[class, attribute]``.
    similarities
        For each source, ``float32[class, known]``, a class's similarity to itself included.
    skipped
        For each method that cannot run, what would enable it.
    tables
        The user's ``traits`` and ``relatedness``, with the rows of classes yet to be asked for.
    texts
        For each of `TEXT_OPTIONS`, the paths that were read.
    """

    known: tuple[str, ...]
    classes: tuple[str, ...]
    senses: Mapping[str, str]
    hierarchy: Hierarchy
    attributes: Mapping[str, xr.DataArray]
    similarities: Mapping[str, xr.DataArray]
    skipped: Mapping[str, str]
    tables: Mapping[str, pd.DataFrame]
    texts: Mapping[str, tuple[Path, ...]]

    def coverage(self) -> pd.DataFrame:
        """Return a table of bool, with a row a class and a column a method: what reaches what."""
        others = ~np.eye(len(self.classes), len(self.known), dtype=bool)
        known = [name for name in self.known if name in self.hierarchy.places]
        reached = {"hierarchy": self.hierarchy.nearest_known(self.classes, known).any(axis=1)}
        for source, values in self.attributes.items():
            reached[f"attributes:{source}"] = (values.values > 0).any(axis=1)
        for source, values in self.similarities.items():
            reached[f"direct:{source}"] = (np.isfinite(values.values) & others).any(axis=1)
        return pd.DataFrame(reached, pd.Index(self.classes, name="class"))

    def unreachable(self) -> list[str]:
        """Return the classes without images that no source says anything about."""
        reached = self.coverage().any(axis=1)
        return [name for name in self.classes[len(self.known) :] if not reached[name]]

    def sense_table(self) -> pd.DataFrame:
        """Return each class's sense and alternatives. Corrected, it can be passed as `senses`."""
        return describe_senses(self.classes, self.senses)

    def to_datasets(self) -> dict[str, xr.Dataset]:
        """Return the groups to store, by their paths below one parent: ``""`` is that parent."""
        attrs = {
            "known": len(self.known),
            "attributes": list(self.attributes),
            "similarities": list(self.similarities),
            "tables": list(self.tables),
            "skipped": dict(self.skipped),
            "texts": {option: list(map(str, paths)) for option, paths in self.texts.items()},
        }
        senses = _text([self.senses.get(name, "") for name in self.classes])
        root = xr.Dataset({"sense": ("class", senses)}, {"class": _text(self.classes)}, attrs)
        arrays = {f"attributes-{source}": array for source, array in self.attributes.items()}
        arrays |= {f"direct-{source}": array for source, array in self.similarities.items()}
        for name, table in self.tables.items():
            cells = table.to_numpy(object).astype(str if name == "traits" else float, order="C")
            coords = {"row": _text(table.index), "column": _text(table.columns)}
            arrays[name] = xr.DataArray(cells, coords)
        groups = {name: array.to_dataset(name="value") for name, array in arrays.items()}
        return {"": root, "hierarchy": self.hierarchy.to_dataset(), **groups}

    @classmethod
    def from_datasets(cls, read: Callable[[str], xr.Dataset]) -> "Facts":
        """Undo `to_datasets`, given a function that returns the group at one of its paths."""
        root = read("")
        classes = tuple(root["class"].values.tolist())
        senses = zip(classes, root["sense"].values.tolist(), strict=True)

        def table(group: str) -> pd.DataFrame:
            array = read(group)["value"]
            return pd.DataFrame(
                array.values.tolist(), *(array[d].values.tolist() for d in array.dims)
            )

        return cls(
            classes[: root.attrs["known"]],
            classes,
            {name: synset for name, synset in senses if synset},
            Hierarchy.from_dataset(read("hierarchy")),
            {s: labelled(table(f"attributes-{s}"), "attribute") for s in root.attrs["attributes"]},
            {s: labelled(table(f"direct-{s}"), "known") for s in root.attrs["similarities"]},
            root.attrs["skipped"],
            {name: table(name) for name in root.attrs["tables"]},
            {option: tuple(map(Path, paths)) for option, paths in root.attrs["texts"].items()},
        )


def labelled(values: pd.DataFrame, columns: str) -> xr.DataArray:
    """Return a table with a row a class as ``float32[class, columns]``."""
    coords = {"class": _text(values.index), columns: _text(values.columns)}
    return xr.DataArray(values.to_numpy(np.float32), coords)


def _text(names: Sequence[str]) -> np.ndarray:
    return np.array(list(names), str)
