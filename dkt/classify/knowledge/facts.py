"""All that is known of a model's classes besides their images, in a form that a model can keep."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from dkt.classify.knowledge.hierarchy import Hierarchy
from dkt.classify.knowledge.senses import describe_senses, stated_sense, word_senses
from dkt.classify.knowledge.traits import indistinguishable
from dkt.core.keys import fingerprint
from dkt.core.text import some

logger = logging.getLogger(__name__)

TEXT_OPTIONS = ("corpus", "captions", "wordnet")

_NAMED = 30  # classes in a message


@dataclass(frozen=True, eq=False, repr=False)
class ClassKnowledge:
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
        The user's ``traits`` and ``relatedness``, with the rows of classes yet to be asked for,
        and the ``senses`` of those classes.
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

    @classmethod
    def blank(cls, known: Sequence[str] = ()) -> "ClassKnowledge":
        """Return the knowledge of classes of which nothing is known but their names."""
        texts: dict[str, tuple[Path, ...]] = dict.fromkeys(TEXT_OPTIONS, ())
        return cls(tuple(known), tuple(known), {}, Hierarchy(), {}, {}, {}, {}, texts)

    @property
    def is_blank(self) -> bool:
        """Whether no source has been consulted."""
        return not (self.skipped or self.similarities)

    @property
    def fingerprint(self) -> str:
        """A digest of all that a model would store."""
        groups = self.to_datasets().items()
        return fingerprint(
            {name: (g.attrs, {k: v.values for k, v in g.variables.items()}) for name, g in groups}
        )

    def without(self, absent: Sequence[str]) -> "ClassKnowledge":
        """Return the knowledge as it would be if some known classes were new."""
        left_out = set(absent)
        known = [name for name in self.known if name not in left_out]
        order = {"class": [*known, *absent]}
        return replace(
            self,
            known=tuple(known),
            classes=tuple(order["class"]),
            attributes={source: values.sel(order) for source, values in self.attributes.items()},
            similarities={
                source: values.sel(order | {"known": known})
                for source, values in self.similarities.items()
            },
        )

    def coverage(self) -> pd.DataFrame:
        """Return a table of bool, with a row a class and a column a method: what reaches what."""
        reached: dict[str, object] = {"hierarchy": self.hierarchy.related(self.classes, self.known)}
        for source, values in self.attributes.items():
            reached[f"attributes:{source}"] = (values.values > 0).any(axis=1)
        for source, values in self.similarities.items():
            stated = np.isfinite(values.values)
            stated[np.diag_indices(len(self.known))] = False
            reached[f"direct:{source}"] = stated.any(axis=1)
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
            "texts": {option: list(map(_from_home, paths)) for option, paths in self.texts.items()},
        }
        senses = _text([self.senses.get(name, "") for name in self.classes])
        root = xr.Dataset({"sense": ("class", senses)}, {"class": _text(self.classes)}, attrs)
        arrays = {f"attributes-{source}": array for source, array in self.attributes.items()}
        arrays |= {f"direct-{source}": array for source, array in self.similarities.items()}
        for name, table in self.tables.items():
            cells = table.to_numpy(object).astype(
                float if name == "relatedness" else object, order="C"
            )
            coords = {"row": _text(table.index), "column": _text(table.columns)}
            arrays[name] = xr.DataArray(cells, coords)
        groups = {name: array.to_dataset(name="value") for name, array in arrays.items()}
        return {"": root, "hierarchy": self.hierarchy.to_dataset(), **groups}

    @classmethod
    def from_datasets(cls, read: Callable[[str], xr.Dataset]) -> "ClassKnowledge":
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
            {
                option: tuple(Path(path).expanduser() for path in paths)
                for option, paths in root.attrs["texts"].items()
            },
        )


def announce(facts: ClassKnowledge, names: Sequence[str]) -> None:
    """Log what was found for `names`."""
    if not names:
        return
    _announce_senses(facts, names)
    asked = set(names)
    coverage = facts.coverage().loc[list(names)]
    counts = ", ".join(f"{method} {count}" for method, count in coverage.sum().items())
    logger.info("Of %d classes, each source reaches: %s.", len(names), counts)
    if unplaced := [name for name in names if name not in facts.hierarchy.places]:
        logger.warning(
            "The hierarchy lacks %s. To place them, pass %s.",
            some(unplaced, _NAMED),
            "--senses or --hierarchy"
            if facts.hierarchy.in_wordnet
            else "their rows in --hierarchy",
        )
    if "table" in facts.attributes:
        if absent := coverage.index[~coverage["attributes:table"]].tolist():
            logger.warning("--attributes states nothing of %s.", some(absent, _NAMED))
        groups = indistinguishable(facts.attributes["table"].to_pandas())
        if alike := [" = ".join(group) for group in groups if asked.intersection(group)]:
            logger.warning("--attributes cannot tell apart: %s.", some(alike, _NAMED))
    if lost := [name for name in facts.unreachable() if name in asked]:
        logger.warning(
            "No source says anything of %s, which therefore cannot be recognised. "
            "Give each a sense (--senses), or a row in --hierarchy or --attributes.",
            some(lost, len(lost)),
        )


def _announce_senses(facts: ClassKnowledge, names: Sequence[str]) -> None:
    guessed = [
        name
        for name in names
        if name in facts.senses and not stated_sense(name) and len(word_senses(name)) != 1
    ]
    if guessed:
        table = describe_senses(guessed[:_NAMED], facts.senses).set_index("class")
        lines = [f"  {name}: {row.sense} ({row.meaning})" for name, row in table.iterrows()]
        if len(guessed) > _NAMED:
            lines.append(f"  and {len(guessed) - _NAMED:,} more")
        logger.info(
            "Names were given these WordNet senses. To correct one, pass --senses with a "
            "class,sense table.\n%s",
            "\n".join(lines),
        )


def labelled(values: pd.DataFrame, columns: str) -> xr.DataArray:
    """Return a table with a row a class as ``float32[class, columns]``."""
    coords = {"class": _text(values.index), columns: _text(values.columns)}
    return xr.DataArray(values.to_numpy(np.float32), coords)


def _from_home(path: Path) -> str:
    """Return a path with ``~`` for the user's home folder, which a shared model must not name."""
    return f"~/{path.relative_to(Path.home())}" if path.is_relative_to(Path.home()) else str(path)


def _text(names: Sequence[str]) -> np.ndarray:
    return np.array(list(names), object)
