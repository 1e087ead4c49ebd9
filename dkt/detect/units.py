"""Cutting pictures into units of work that stay the same when the input grows."""

import zlib
from collections.abc import Sequence
from itertools import chain, groupby

from dkt.core.errors import collecting_left_out
from dkt.io.paths import stamps
from dkt.io.pictures import Picture, batches
from dkt.runtime.checkpoint import read_part
from dkt.runtime.stage import Stage, Unit

_PHOTOS_A_BATCH = 16
_FRAMES_A_BATCH = 16


def stable_batches(pictures: Sequence[Picture]) -> list[list[Picture]]:
    """Cut clips at keyframes, and photos where a hash of the name says.

    One more photo then changes its own batch alone, where a fixed size would shift all later ones.
    """
    result: list[list[Picture]] = []
    for is_photo, run in groupby(pictures, key=lambda picture: picture.frame is None):
        if not is_photo:
            result += batches(run, _FRAMES_A_BATCH)
            continue
        batch: list[Picture] = []
        for photo in run:
            if not batch:
                result.append(batch)
            batch.append(photo)
            ends = zlib.crc32(photo.name.encode(errors="replace")) % _PHOTOS_A_BATCH == 0
            if ends or len(batch) == 3 * _PHOTOS_A_BATCH:
                batch = []
    return result


def picture_units(pictures: Sequence[Picture]) -> list[Unit]:
    """Return a unit for each batch, which is redone if one of its files changes."""
    known = _stamps(pictures)
    return [Unit(str(b[0]), b, _identity(b, known)) for b in stable_batches(pictures)]


def resumed_units(pictures: Sequence[Picture], stage: Stage) -> list[Unit]:
    """Like `picture_units`, but take any of the stage's parts that names a picture in its ``key``.

    So another choice from a pool repeats no work. The units may hold further pictures, or repeats.
    """

    def is_done(unit: Unit) -> bool:
        with collecting_left_out():
            return stage.saved(unit.identity) is not None

    usual = picture_units(pictures)
    units = list(filter(is_done, usual))
    wanted = {picture_key(picture): picture for picture in pictures}
    for picture in chain.from_iterable(unit.items for unit in units):
        wanted.pop(picture_key(picture), None)
    finished = len(units)
    for part in map(read_part, sorted(stage.folder.glob("*.part")) if wanted else ()):
        keys = part.arrays["key"].tolist() if part else []
        if any(key in wanted for key in keys) and is_done(unit := _unit([*map(picture_of, keys)])):
            units.append(unit)
            for key in keys:
                wanted.pop(key, None)
    return usual if len(units) == finished else units + picture_units([*wanted.values()])


def picture_key(picture: Picture) -> str:
    """Return a text by which a part can say which pictures it holds."""
    return f"{picture.source}#{picture.frame}"


def picture_of(key: str) -> Picture:
    """Return the picture that has a `picture_key`."""
    source, _, frame = key.rpartition("#")
    return Picture(source, None if frame == "None" else int(frame), source.rpartition("/")[2])


def noun_for(pictures: Sequence[Picture]) -> str:
    """Return what progress should call these pictures."""
    return "images" if any(picture.frame is None for picture in pictures) else "frames"


def identity_of(batch: Sequence[Picture]) -> object:
    """Return the files of a batch with their versions, and its frames."""
    return _identity(batch, _stamps(batch))


def _stamps(pictures: Sequence[Picture]) -> dict[str, object]:
    sources = dict.fromkeys(picture.source for picture in pictures)
    return dict(zip(sources, stamps(sources), strict=True))


def _identity(batch: Sequence[Picture], known: dict[str, object]) -> object:
    sources = dict.fromkeys(picture.source for picture in batch)
    return [(source, known[source]) for source in sources], [p.frame for p in batch]


def _unit(batch: Sequence[Picture]) -> Unit:
    return Unit(str(batch[0]), batch, identity_of(batch))
