"""The pictures that a network does not learn from. They tell when to stop, and its thresholds."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from dkt.core.boxes import CORNERS
from dkt.core.metrics import all_point_ap, match, precision_recall
from dkt.detect.neural.tiles import Objects, Tile
from dkt.detect.relatives import relatives_of, signatures_of
from dkt.detect.splits import Groups, split_off
from dkt.detect.thresholds import best_f1
from dkt.io.annotations.box_set import BoxSet

_FEWEST_PICTURES = 30  # with objects; of fewer, all are learnt from
_PARTS, _ENOUGH = 10, 100  # one part is held out, or about this many photos or clips with objects
_MOST_LOST = 0.3  # of the pictures or of a class's boxes, as when there are only two groups
_MOST_TILES = 200  # with objects, and as many without
_FEWEST_TO_STOP = 30  # objects
_FEWEST_OBJECTS, _THRESHOLD = 10, 0.3  # to choose a class's threshold on, and what serves otherwise


def hold_out(
    tiles: Sequence[Tile], examples: BoxSet, groups: Groups, seed: int, folder: Path
) -> tuple[list[Tile], list[Tile]]:
    """Return the tiles to learn from, and the held-out ones, if any can be spared.

    Of many held-out tiles a sample is taken. An empty one is listed as often as keeps their share.
    """
    sure = examples.boxes[~examples.boxes["ignore"]]
    if sure["picture"].nunique() < _FEWEST_PICTURES:
        return list(tiles), []
    signatures = signatures_of(examples.pictures, folder)
    relatives = relatives_of(examples.pictures, signatures, examples.bursts)
    sources = {examples.pictures[place].source for place in sure["picture"].unique()}
    parts = max(_PARTS, len(sources) // _ENOUGH)
    is_learnt, is_held = split_off(examples, groups, seed, relatives, parts)
    if 1 - is_learnt.mean() > _MOST_LOST:
        return list(tiles), []
    is_lost = pd.Series(~is_learnt[sure["picture"]], sure.index)
    is_scarce = is_lost.groupby(sure["label"]).transform("mean") > _MOST_LOST
    is_learnt[sure["picture"][is_scarce]] = True
    held = [tile for tile in tiles if is_held[tile.picture] and not is_learnt[tile.picture]]
    full, empty = ([t for t in held if t.objects.sure.any() == wanted] for wanted in (True, False))
    step = math.ceil(len(full) / _MOST_TILES) or 1
    repeats = math.ceil(len(empty) / step / _MOST_TILES) or 1
    held = full[::step] + empty[:: step * repeats] * repeats
    return [tile for tile in tiles if is_learnt[tile.picture]], held


def can_stop(held: Sequence[Tile]) -> bool:
    """Whether these tiles hold enough objects to tell that training has stalled."""
    return sum(tile.objects.sure.sum() for tile in held) >= _FEWEST_TO_STOP


def judge(
    answers: Sequence[tuple[Objects, np.ndarray]], tiles: Sequence[Tile], classes: int
) -> pd.DataFrame:
    """Return each class's ``ap50``, ``ap75`` and ``threshold``, from what is found on `tiles`."""
    figures = pd.DataFrame({"ap50": np.nan, "ap75": np.nan, "threshold": [_THRESHOLD] * classes})
    if not tiles:
        return figures
    objects, scores = zip(*answers, strict=True)
    found = _table(objects).assign(score=np.concatenate(scores))
    for number, truth in _table([tile.objects for tile in tiles]).groupby("class"):
        matches = match(found[found["class"] == number], truth)
        loose, tight = precision_recall(matches, 0.5), precision_recall(matches, 0.75)
        is_known = loose.positives >= _FEWEST_OBJECTS and loose.hits.any()
        threshold = best_f1(loose) if is_known else _THRESHOLD
        figures.loc[number] = 100 * all_point_ap(loose), 100 * all_point_ap(tight), threshold
    return figures


def _table(objects: Sequence[Objects]) -> pd.DataFrame:
    """Return the objects of some tiles as the metrics take them."""
    boxes, classes, sure = map(np.concatenate, zip(*objects, strict=True))
    pictures = np.repeat(np.arange(len(objects)), [len(each.boxes) for each in objects])
    columns = {"picture": pictures, "class": classes, "ignore": ~sure, "crowd": ~sure}
    return pd.DataFrame(boxes, columns=CORNERS).assign(**columns)
