"""Boxes on pictures: labels and detections alike."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from dkt.core.boxes import CORNERS
from dkt.core.errors import InputError
from dkt.core.text import choices, fold, some
from dkt.io.pictures import Picture, match_pictures

COLUMNS = {
    "picture": np.int64,
    "label": object,
    **dict.fromkeys(CORNERS, np.float64),
    "score": np.float64,
    "ignore": bool,
    "crowd": bool,
}
STEERED, BLIND = "steered", "blind"
_DEFAULTS = {"score": np.nan, "ignore": False, "crowd": False}


@dataclass(frozen=True, eq=False)
class BoxSet:
    """Pictures, those without any box too, and a table of the boxes on them.

    Attributes
    ----------
    pictures
        Those that somebody labelled, or a model looked at. One without a box is empty.
    boxes
        A row for each box. ``picture`` is a place in `pictures`, ``label`` the class, and
        ``x1, y1, x2, y2`` the corners in pixels. These may be left out: ``score`` (NaN for a
        label), ``ignore`` (neither an example nor a mistake) and ``crowd`` (an ignored region
        that holds many objects).
    declared
        Classes that the file lists, which need not have a box.
    nameless
        Whether the file names no class, so that the boxes stand for any one class.
    store
        The detections store that the boxes are from, if any, which has their thresholds.
    thresholds
        The operating threshold of each class, if a file of detections states it.
    bursts
        A name for the burst of each photo, by its source, if the file groups them.
    steering
        By a photo's source: "steered" if a model chose it for labelling or guessed its boxes, and
        "blind" if it was offered beside such photos, to test on.

    Examples
    --------
    >>> import dkt
    >>> from pathlib import Path
    >>> rows = ["image,label,x1,y1,x2,y2,score", "a.jpg,fox,5,5,45,25,.9", "b.jpg,deer,0,0,9,9,.2"]
    >>> _ = Path("found.csv").write_text("\\n".join(rows))
    >>> found = dkt.read_boxes("found.csv", need_images=False)
    >>> found.classes
    ['deer', 'fox']
    >>> found.where(found.boxes["score"] > 0.5)
    <BoxSet: 1 boxes on 2 pictures>
    >>> [found.pictures[place].name for place in found.of_class("deer").boxes["picture"]]
    ['b.jpg']
    """

    pictures: Sequence[Picture]
    boxes: pd.DataFrame
    declared: tuple[str, ...] = ()
    nameless: bool = False
    store: str | None = None
    thresholds: Mapping[str, float] = field(default_factory=dict)
    bursts: Mapping[str, str] = field(default_factory=dict)
    steering: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        absent = {name: value for name, value in _DEFAULTS.items() if name not in self.boxes}
        boxes = self.boxes.assign(**absent).reindex(columns=list(COLUMNS)).astype(COLUMNS)
        object.__setattr__(self, "boxes", boxes.reset_index(drop=True))
        object.__setattr__(self, "pictures", tuple(self.pictures))

    def __repr__(self) -> str:
        return f"<BoxSet: {len(self.boxes):,} boxes on {len(self.pictures):,} pictures>"

    @property
    def classes(self) -> list[str]:
        """The classes that have a box, sorted."""
        return sorted(self.boxes["label"].unique())

    @property
    def listed_classes(self) -> list[str]:
        """The declared classes in their order, then any others that have a box."""
        names = {fold(name): name for name in (*self.declared, *self.classes)}
        return list(dict.fromkeys([*names.values(), *self.classes]))

    def for_classes(self, names: Sequence[str]) -> "BoxSet":
        """Return a set in which boxes without a class count for one of `names` at most.

        Raises
        ------
        InputError
            If there are several `names`, and the format's usual class is not among them.
        """
        if not self.nameless or not names:
            return self
        usual = [name for name in names if fold(name) in map(fold, self.classes)]
        if len(names) > 1 and self.classes and not usual:
            raise InputError(
                f"Boxes that name no class cannot be of {some(names)} at once. Ask for one class, "
                "or give the file a column of classes."
            )
        name = (usual or names)[0]
        return replace(self, boxes=self.boxes.assign(label=name), declared=(name,), nameless=False)

    def of_class(self, name: str, *, required: bool = True) -> "BoxSet":
        """Return all the pictures, with the boxes of one class, relabelled as `name` is spelt.

        Raises
        ------
        InputError
            If the class is `required` and has no box. The message lists the classes.
        """
        spellings = [label for label in self.classes if fold(label) == fold(name)]
        if self.nameless and not spellings:
            spellings = self.classes
        if required and not spellings:
            raise InputError(
                f"There is no box of class {name!r}. The classes are: "
                f"{choices(name, self.classes)}."
            )
        boxes = self.boxes[self.boxes["label"].isin(spellings)].assign(label=name)
        return BoxSet(self.pictures, boxes, (name,), bursts=self.bursts)

    def where(self, keep: np.ndarray | pd.Series) -> "BoxSet":
        """Return all the pictures, with the boxes for which `keep` is true."""
        return replace(self, boxes=self.boxes[np.asarray(keep, bool)])

    def take(self, places: Iterable[int]) -> "BoxSet":
        """Return the pictures at some places, in that order, with their boxes."""
        chosen = list(places)
        moves = np.full(len(self.pictures), -1)
        moves[chosen] = np.arange(len(chosen))
        return self._moved([self.pictures[place] for place in chosen], moves)

    def on(self, pictures: Sequence[Picture]) -> "BoxSet":
        """Return the boxes that lie on `pictures`, which another tool may have named."""
        return self._moved(pictures, match_pictures(self.pictures, pictures))

    def by_picture(self) -> Iterator[tuple[Picture, pd.DataFrame]]:
        """Yield every picture with its rows of `boxes`."""
        ordered = self.boxes.sort_values("picture", kind="stable")
        ends = np.searchsorted(ordered["picture"], np.arange(len(self.pictures) + 1))
        for place, picture in enumerate(self.pictures):
            yield picture, ordered.iloc[ends[place] : ends[place + 1]]

    def _moved(self, pictures: Sequence[Picture], moves: np.ndarray) -> "BoxSet":
        boxes = self.boxes.assign(picture=moves[self.boxes["picture"].to_numpy()])
        return replace(self, pictures=pictures, boxes=boxes[boxes["picture"] >= 0])


def concatenate(sets: Sequence[BoxSet]) -> BoxSet:
    """Return the pictures and boxes of one or more sets. A picture in several is listed once."""
    places: dict[tuple[str, int | None], int] = {}
    pictures: list[Picture] = []
    tables = []
    for part in sets:
        for picture in part.pictures:
            if (picture.source, picture.frame) not in places:
                places[picture.source, picture.frame] = len(pictures)
                pictures.append(picture)
        moves = np.array([places[picture.source, picture.frame] for picture in part.pictures], int)
        tables.append(part.boxes.assign(picture=moves[part.boxes["picture"].to_numpy()]))
    declared = tuple(dict.fromkeys(name for part in sets for name in part.declared))
    bursts = {source: burst for part in sets for source, burst in part.bursts.items()}
    return BoxSet(pictures, pd.concat(tables), declared, bursts=bursts)
