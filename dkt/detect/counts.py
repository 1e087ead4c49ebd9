"""The table of counts: a row for every picture, with its time and how many of each class it has."""

from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta

import numpy as np
import pandas as pd

from dkt.core.text import fold
from dkt.io.annotations.box_set import BoxSet
from dkt.io.images import shot
from dkt.io.pictures import Picture, is_clip
from dkt.io.video import index_clip, start_time

_READERS = 8  # threads, which mostly wait for the disk


def count_table(
    sure: BoxSet, pictures: Sequence[Picture], unread: Collection[str], lost: Sequence[Picture]
) -> pd.DataFrame:
    """Return ``image,frame,seconds,time,utc_offset,status``, a column a class, and ``path``.

    Pictures that `sure` does not list have no counts. Their status is "unreadable" if their place
    is among the `unread`, and otherwise "not seen". The `lost` come last, and are not opened.
    """
    classes, real = sure.listed_classes, sure.boxes[~sure.boxes["ignore"]]
    counts = np.zeros((len(sure.pictures), len(classes)), int)
    np.add.at(counts, (real["picture"], pd.Index(classes).get_indexer(real["label"])), 1)
    seen = [picture.place for picture in sure.pictures]
    status = dict.fromkeys([*unread, *(picture.place for picture in lost)], "unreadable")
    status.update(zip(seen, np.where(counts.any(axis=1), "found", "empty").tolist(), strict=True))

    times, pictures = _times(pictures), [*pictures, *lost]
    places = [picture.place for picture in pictures]
    table = pd.DataFrame(
        {
            "image": [picture.name for picture in pictures],
            "frame": pd.array([picture.frame for picture in pictures], dtype="Int64"),
            **{name: column + [None] * len(lost) for name, column in times.items()},
            "status": [status.get(place, "not seen") for place in places],
        }
    )
    names = _column_names(classes, [*table, "path"])
    numbers = pd.DataFrame(counts, seen, names, "Int64").reindex(places).reset_index(drop=True)
    return table.join(numbers).assign(path=[picture.source for picture in pictures])


def _times(pictures: Sequence[Picture]) -> dict[str, list[object]]:
    """Return each one's seconds in its clip, its clock time, and that clock's hours from UTC."""
    sources = list(dict.fromkeys(picture.source for picture in pictures))
    with ThreadPoolExecutor(_READERS) as readers:
        starts = dict(zip(sources, readers.map(_start, sources), strict=True))
    # Spreadsheets and pandas parse a column whose times all have one form.
    digits = "milliseconds" if any(p.frame is not None for p in pictures) else "seconds"
    columns: dict[str, list[object]] = {"seconds": [], "time": [], "utc_offset": []}
    for picture in pictures:
        seconds = time = hours = None
        if picture.frame is not None:
            position = picture.position or index_clip(picture.source)[picture.frame]
            seconds = round(position.seconds, 3)
        if start := starts[picture.source]:
            time = (start.replace(tzinfo=None) + timedelta(0, seconds or 0)).isoformat(" ", digits)
            hours = None if (offset := start.utcoffset()) is None else offset / timedelta(hours=1)
        for column, value in zip(columns.values(), (seconds, time, hours), strict=True):
            column.append(value)
    return columns


def _start(source: str) -> datetime | None:
    return start_time(source) if is_clip(source) else shot(source)[0]


def _column_names(classes: Sequence[str], others: Sequence[str]) -> list[str]:
    """Return the classes, with " count" after any that has the name of another column."""
    taken, names = set(map(fold, [*others, *classes])), []
    for name in classes:
        if fold(name) in others:
            while fold(name) in taken:
                name += " count"
            taken.add(fold(name))
        names.append(name)
    return names
