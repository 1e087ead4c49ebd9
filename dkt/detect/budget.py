"""Which pictures of a pool are worth a mentor's time, or a person's. See docs/methods/clips.md."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.ndimage import uniform_filter

from dkt.core.errors import InputError
from dkt.core.keys import fingerprint
from dkt.detect.relatives import signatures_of
from dkt.io.pictures import Picture, moment_of
from dkt.learning.likeness import outlines
from dkt.learning.neighbours import nearest

_BLOCK = 256  # pictures that share a background
_LAGS = (1, 4, 16, 64)  # pictures back, at which a change is sought
_NOISE = 0.03  # the share of its brightness by which a thumbnail's pixel varies unprovoked
_FULL = 64  # changed pixels of a thumbnail, from which more do not count
_BUSY_RUN = 7  # busy pictures that are chosen for each quiet one
_BESIDE_SEEN = 16  # frames
_COMPARED = 2048  # pictures at least, among which near copies are sought


def most_useful(
    pictures: Sequence[Picture], count: int, folder: Path, seed: int = 0
) -> list[Picture]:
    """Return the `count` pictures that `best_first` chooses, in the pool's order."""
    if count >= len(pictures):
        return list(pictures)
    chosen = set(best_first(pictures, count, folder, seed))
    return [picture for picture in pictures if picture in chosen]


def best_first(
    pictures: Sequence[Picture],
    count: int,
    folder: Path,
    seed: int = 0,
    *,
    weights: np.ndarray | None = None,
    seen: Collection[Picture] = (),
) -> list[Picture]:
    """Choose `count` readable pictures: spread over clips and time, and mostly with a change.

    A larger count or a grown pool keeps most of the choice.

    Parameters
    ----------
    folder
        Where signatures are kept.
    weights
        (pictures,) from 0, on any scale: how much each is wanted, such as a model's doubt.
    seen
        Pictures of the pool that have their boxes. Their copies and neighbours count less.
    """
    if count < 1:
        raise InputError(f"{count:,} pictures are to be chosen. Ask for 1 or more.")
    signatures, known = signatures_of(pictures, folder), {picture.place for picture in seen}
    is_seen = np.array([picture.place in known for picture in pictures], bool)
    readable = signatures["digest"] != 0
    busy, quiet = np.zeros((2, len(pictures)))
    if weights is not None:
        weights = np.nan_to_num(weights)
        weights = np.square(weights / (weights.max(initial=0) or 1)) + 1e-6
    for name, is_clip, places in _sequences(pictures, readable):
        change, worth = activity(signatures["grey"], places), np.ones(len(places))
        if weights is not None:
            change += 1 / _FULL  # a model may doubt what stands still
            worth = weights[places]
        if is_clip:
            worth *= _remoteness(is_seen[places])
        names = [name] if is_clip else [pictures[place].name for place in places]
        luck = np.array([int(fingerprint(each, seed)[:12], 16) + 1 for each in names]) / 2**48
        busy[places] = _claims(change * worth, luck)
        quiet[places] = _claims(worth * (change == 0), luck)

    is_open = readable & ~is_seen
    first, second = (_ranked(claims, is_open) for claims in (busy, quiet))
    compared = np.append(np.flatnonzero(is_seen), first[: max(_COMPARED, 4 * count)])
    copies = compared[_near_copies(signatures["grey"][compared])]
    first = first[~np.isin(first, copies)]
    turns = np.append(np.arange(1, len(first) + 1) / _BUSY_RUN, np.arange(1, len(second) + 1))
    order = np.append(first, second)[np.argsort(turns, kind="stable")]
    order = np.concatenate([np.flatnonzero(is_seen), order, copies])
    repeats = pd.Series(signatures["digest"][order]).duplicated().to_numpy()
    order = order[np.argsort(repeats, kind="stable")]
    return [pictures[place] for place in order[is_open[order]][:count]]


def activity(thumbnails: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Return how much goes on, from 0 to 1, in each of the thumbnails at `places`, taken in order.

    A pixel counts if it differs both from the background and from an earlier picture, by more than
    it usually does. So light, leaves in the wind and what has come to rest count little.
    """
    result = np.ones(len(places))
    for start in range(0, len(places), _BLOCK) if len(places) > 1 else ():
        first = max(0, min(start, len(places) - _BLOCK))
        detail = _detail(thumbnails[places[first : start + _BLOCK]])
        sample = slice(None, None, 1 + len(detail) // 64)
        background = np.median(detail[sample], axis=0)
        strange = np.abs(detail - background)
        # A moving camera, or unrelated photos, leave a flat background, which excuses nothing.
        usual = np.minimum(4 * np.median(strange[sample], axis=0), 2 * np.abs(background).mean())
        stands_out, rates = strange > _NOISE + usual, []
        for lag in _LAGS:
            changed = stands_out & (np.abs(detail - np.roll(detail, lag, 0)) > _NOISE + usual)
            rates.append(np.sqrt(np.minimum(changed.sum(axis=1) / _FULL, 1) / lag))
        result[start : start + _BLOCK] = np.max(rates, axis=0)[start - first :]
    return result


def _detail(thumbnails: np.ndarray) -> np.ndarray:
    """Return (pictures, pixels): brightness relative to its surroundings, whatever the exposure."""
    logs = np.log(thumbnails + np.float32(32))
    return (logs - uniform_filter(logs, (1, 7, 7))).reshape(len(logs), -1)


def _sequences(
    pictures: Sequence[Picture], readable: np.ndarray
) -> list[tuple[str, bool, np.ndarray]]:
    """Return the name of each clip or folder of photos, whether it is a clip, and its places."""
    members = defaultdict(list)
    for place in np.flatnonzero(readable).tolist():
        moment = moment_of(pictures[place])
        source, frame = moment or (pictures[place].source.rpartition("/")[0], 0)
        members[source, bool(moment)].append((frame, place))
    return [
        (pictures[min(own)[1]].name, is_clip, np.array(sorted(own))[:, 1])
        for (_, is_clip), own in members.items()
    ]


def _remoteness(is_seen: np.ndarray) -> np.ndarray:
    """Return a factor for each frame of a clip, which rises to 1 away from those seen."""
    marks, frames = np.r_[-np.inf, np.flatnonzero(is_seen), np.inf], np.arange(len(is_seen))
    after = np.searchsorted(marks, frames)
    return np.minimum(
        np.minimum(marks[after] - frames, frames - marks[after - 1]) / _BESIDE_SEEN, 1
    )


def _claims(masses: np.ndarray, luck: np.ndarray) -> np.ndarray:
    """Return how soon each picture of a sequence is chosen: the highest first, and none at 0.

    `luck` is uniform up to 1. Photos have one each, and race in proportion to their masses. A clip
    has one, which places a ruler along its summed masses: the frames at the longest marks go first.
    Sequences get turns in proportion to the root of their mass, so that short ones are heard too.
    """
    if len(luck) == len(masses):
        order = np.argsort(masses / np.log(luck * (1 - 1e-9)), kind="stable")
    else:
        steps = np.ceil(masses * 2**24).astype(np.int64)
        ends = int(luck[0] * 2**48) + np.cumsum(steps)
        lengths = np.frexp(ends ^ (ends - steps))[1]
        order = np.lexsort(((ends >> lengths) * 0.6180339887 % 1, -lengths))
    turns = np.argsort(order) + 0.5 + luck[order[0] % len(luck)] / 100
    return np.where(masses > 0, np.sqrt(masses.sum()) / turns, 0)


def _ranked(claims: np.ndarray, is_open: np.ndarray) -> np.ndarray:
    places = np.flatnonzero(is_open & (claims > 0))
    return places[np.argsort(-claims[places], kind="stable")]


def _near_copies(thumbnails: np.ndarray) -> np.ndarray:
    """Return bool (pictures,): which differ from an earlier one by no more than noise."""
    copies = np.zeros(len(thumbnails), bool)
    for others in nearest(outlines(thumbnails), 4)[0].T if len(thumbnails) else ():
        later = np.flatnonzero((others >= 0) & (others < np.arange(len(others))))
        for start in range(0, len(later), _BLOCK):
            rows = later[start : start + _BLOCK]
            apart = np.abs(_detail(thumbnails[rows]) - _detail(thumbnails[others[rows]]))
            copies[rows] |= apart.max(axis=1) <= _NOISE
    return copies
