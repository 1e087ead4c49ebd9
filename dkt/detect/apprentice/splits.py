"""Splitting pictures into folds without separating what belongs together."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from dkt.errors import InputError
from dkt.io.annotations.box_set import BoxSet
from dkt.io.locations import Location
from dkt.io.pictures import Picture, without_suffix
from dkt.io.tables import read_table
from dkt.io.text import fold

Groups = Mapping[str, str]
"""The group of a photo, a clip or a folder, by its folded name without extension."""


def read_groups(path: Location) -> Groups:
    """Read a path,group table, whose paths name photos, clips or folders of them."""
    columns = {"path": ("image", "file", "filename", "clip", "video"), "group": ("camera", "site")}
    table = read_table(path, columns, headerless=True)
    groups = {_key(name): fold(group) for name, group in table.itertuples(index=False) if group}
    if not groups:
        raise InputError(f"{path} gives no group. Fill in its group column.")
    return groups


def assign_folds(boxes: BoxSet, count: int, groups: Groups, seed: int) -> np.ndarray:
    """Return a fold for each picture, so that each fold has its share of every class.

    A group stays whole, and so does a clip, unless it is much more than one fold's share. Then it
    is cut into `count` stretches, and the last fold has its end.
    """
    members = defaultdict(list)
    for place, picture in enumerate(boxes.pictures):
        members[_group(picture, groups) or picture.source].append(place)
    if groups and members.keys().isdisjoint(groups.values()):
        raise InputError(f"--groups lists none of the pictures, such as {boxes.pictures[0].name}.")
    counts = np.zeros((len(boxes.pictures), len(boxes.classes) + 1))
    counts[:, -1] = 1
    real = boxes.boxes[~boxes.boxes["ignore"]]
    np.add.at(counts, (real["picture"], np.searchsorted(boxes.classes, real["label"])), 1)
    shares = counts / np.maximum(counts.sum(axis=0), 1)

    folds, loads = np.zeros(len(counts), int), np.zeros((count, counts.shape[1]))
    named, whole = set(groups.values()), []
    for key, places in members.items():
        is_clip = key not in named and boxes.pictures[places[0]].frame is not None
        if is_clip and shares[places].sum(axis=0).max() > 1.5 / count:
            folds[places] = count - 1 - np.arange(len(places))[::-1] * count // len(places)
            np.add.at(loads, folds[places], shares[places])
        else:
            whole.append(places)
    shuffled = [whole[index] for index in np.random.default_rng(seed).permutation(len(whole))]
    for places in sorted(shuffled, key=lambda places: -shares[places].sum(axis=0).max()):
        weight = shares[places].sum(axis=0)
        folds[places] = emptiest = np.argmin(loads @ weight)
        loads[emptiest] += weight
    return folds


def hold_out(boxes: BoxSet, groups: Groups, seed: int) -> tuple[BoxSet, BoxSet]:
    """Return about four fifths of the pictures, and the rest."""
    folds = assign_folds(boxes, 5, groups, seed)
    held = folds == folds.max()
    if held.all():
        raise InputError("Nothing can be held out of one picture or group. Give more, or --test.")
    return boxes.take(np.flatnonzero(~held)), boxes.take(np.flatnonzero(held))


def _group(picture: Picture, groups: Groups) -> str | None:
    """The group of the longest stretch of the picture's path that the table lists."""
    parts = _key(picture.source).split("/") if groups else []
    stretches = ("/".join(parts[i:end]) for end in range(len(parts), 0, -1) for i in range(end))
    return next((groups[stretch] for stretch in stretches if stretch in groups), None)


def _key(name: str) -> str:
    return fold(without_suffix(name.replace("\\", "/").removeprefix("./").rstrip("/")))
