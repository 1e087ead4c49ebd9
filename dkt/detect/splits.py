"""What to learn from and what to measure on, without separating what belongs together."""

import logging
import math
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import compress, groupby, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from dkt.core.errors import InputError
from dkt.core.keys import fingerprint
from dkt.core.text import fold, some
from dkt.detect.relatives import among_frames, beside_stills, copies_of, relatives_of, signatures_of
from dkt.io.annotations.box_set import BLIND, STEERED, BoxSet, concatenate
from dkt.io.paths import Location
from dkt.io.pictures import Picture, moment_of, without_suffix
from dkt.io.tables import read_table
from dkt.learning.relatives import BESIDE_TEST, COPY_OF_TEST, Relatives, SplitRecord

logger = logging.getLogger(__name__)

Groups = Mapping[str, str]
"""The group of a photo, a clip or a folder, by its folded name without extension."""

GAP = -1
"""The fold of a frame that lies just before a cut, and so belongs to neither side."""

_PARTS = 5  # of which one is held out
_LONG = 1.5  # times a fold's share, from which a clip is cut
_MOST = 0.75  # of a class or a pool, from which a run of related photos is cut
_MOST_TAKEN = 0.6  # of the labelled pictures, by the blind ones and their relatives
_MARGIN = 12  # frames on each side of a cut in a clip, which are left out
_BURST = 30  # the most pictures of the pool that one test picture takes with it
_UNFAIR = (
    "A model chose {:,} of the {:,} test pictures or guessed their boxes, so the figures do not "
    "hold for the pool, least of all that model's. Label others without --model, as --test."
)
_TOO_FEW = "Nothing can be held out of one picture, burst or group. Give more, or --test."


class Split(NamedTuple):
    """A study's pictures. Where there are no labels, `test` has pictures of the pool and no box."""

    labelled: BoxSet
    pool: list[Picture]
    test: BoxSet


def split_by_name(
    labelled: BoxSet,
    pool: list[Picture],
    test: BoxSet | None,
    classes: Sequence[str],
    groups: Groups,
    seed: int,
) -> Split:
    """Hold out a part if there is no `test`. This decodes nothing, so checks and plans use it."""
    if test is None and not labelled.pictures:
        held = hold_out_pool(pool, groups)
        return Split(labelled, [*compress(pool, ~held)], _unlabelled([*compress(pool, held)]))
    rest = labelled
    if test is None:
        studied = _of_classes(labelled, classes)
        held = hold_out(studied, groups, seed)
        rest, test = studied.take(np.flatnonzero(~held)), studied.take(np.flatnonzero(held))
    rest = apart_from(rest, test.pictures)
    _check_labels(rest, classes if labelled.pictures else ())
    return Split(rest, pool, test)


def split_study(
    labelled: BoxSet,
    pool: list[Picture],
    test: BoxSet | None,
    classes: Sequence[str],
    groups: Groups,
    seed: int,
    folder: Path,
    record: SplitRecord,
) -> Split:
    """Return the split that a study runs on, in which nothing gives the test pictures away."""
    is_own, has_labels = test is None, bool(labelled.pictures)
    steering = (labelled if test is None else test).steering
    labelled = _of_classes(labelled, classes) if is_own and has_labels else labelled
    ours, pools = (_Side.of(each, folder) for each in (labelled.pictures, pool))
    if test is not None:
        tested = _Side.of(test.pictures, folder)
        ours = ours.without(ours.giving_away(tested), record, "labelled pictures")
        record.count_related(ours.relatives(labelled.bursts), "labelled pictures")
    elif has_labels:
        relatives = ours.relatives(labelled.bursts)
        held, tied = _hold_out_fairly(labelled, groups, seed, relatives, steering)
        logger.info("There is no --test, so %d labelled pictures are held out.", held.sum())
        test = labelled.take(np.flatnonzero(held))
        ours, tested = ours.cut(held, relatives, record, "labelled pictures", tied)
    else:
        relatives = pools.relatives({})
        held = hold_out_pool(pool, groups, relatives)
        logger.info(
            "There are no labels, so %d of the pool's pictures are held out, to measure agreement "
            "with the mentor.",
            held.sum(),
        )
        pools, tested = pools.cut(held, relatives, record, "pool's pictures")
        test = _unlabelled(tested.pictures)

    if steered := sum(steering.get(picture.source) == STEERED for picture in test.pictures):
        record.caution(_UNFAIR.format(steered, len(test.pictures)))
    elif STEERED in steering.values() and is_own:
        record.sentences.append("No model chose the test pictures, or guessed their boxes.")
    reasons = {}
    if has_labels or not is_own:
        reasons = pools.giving_away(tested, _MARGIN * is_own)
        reasons[BESIDE_TEST] |= beside_stills(pools.pictures, test.pictures, _MARGIN)
        for name in classes:
            if test.of_class(name, required=False).boxes["ignore"].all():
                logger.warning("There is no %s to test on, among: %s.", name, some(test.classes))
    if has_labels and is_own:
        reasons[BESIDE_TEST] |= pools.in_bursts_of(tested, labelled.bursts)
    taken = {group_of(picture, groups) for picture in test.pictures} - {None}
    in_group = [group_of(picture, groups) in taken for picture in pools.pictures]
    reasons["in a group with test pictures"] = np.array(in_group, bool)
    if np.any([*reasons.values()], axis=0).all():
        causes = " or ".join(reason for reason, chosen in reasons.items() if chosen.any())
        raise InputError(
            f"Each of the pool's pictures is {causes or BESIDE_TEST}. Give other footage, or "
            "ranges that do not overlap in --pool-frames and --test-frames."
        )
    kept = set(ours.pictures)
    rest = labelled.take(n for n, picture in enumerate(labelled.pictures) if picture in kept)
    _check_labels(rest, classes if has_labels else ())
    return Split(rest, pools.without(reasons, record, "pool's pictures").pictures, test)


def apart_from(found: BoxSet, pictures: Sequence[Picture]) -> BoxSet:
    """Return the pictures that are not among `pictures`, by any link, with their boxes."""
    real = cache(os.path.realpath)
    known = {(real(picture.source), picture.frame) for picture in pictures}
    places = enumerate(found.pictures)
    return found.take(n for n, p in places if (real(p.source), p.frame) not in known)


def read_groups(path: Location) -> Groups:
    """Read a path,group table, whose paths name photos, clips or folders of them."""
    columns = {"path": ("image", "file", "filename", "clip", "video"), "group": ("camera", "site")}
    table = read_table(path, columns, headerless=True, what="groups")
    groups = {_key(name): fold(group) for name, group in table.itertuples(index=False) if group}
    if not groups:
        raise InputError(f"{path} gives no group. Fill in its group column.")
    return groups


def assign_folds(
    boxes: BoxSet, count: int, groups: Groups, seed: int, relatives: Relatives | None = None
) -> np.ndarray:
    """Return a fold for each picture, so that each fold has its share of every class.

    A group and `relatives` stay whole, and so does a clip, unless it is much more than one fold's
    share. Then it is cut into `count` stretches, with a `GAP` between them.
    """
    return _with_gaps(boxes.pictures, _folds(boxes, count, groups, seed, relatives), relatives)


def split_off(
    boxes: BoxSet,
    groups: Groups,
    seed: int,
    relatives: Relatives | None = None,
    parts: int = _PARTS,
) -> tuple[np.ndarray, np.ndarray]:
    """Return two masks (pictures,): what to learn from, and one of `parts` to measure on.

    A `GAP` is in neither. Where nothing can be held out, all is to be learnt from.
    """
    folds = _folds(boxes, parts, groups, seed, relatives)
    held = (folds == folds.max(initial=0)) & (folds > folds.min(initial=parts))
    return _with_gaps(boxes.pictures, held.astype(int), relatives) == 0, held


def hold_out(
    boxes: BoxSet, groups: Groups, seed: int, relatives: Relatives | None = None
) -> np.ndarray:
    """Return bool (pictures,): about a fifth."""
    if not (held := split_off(boxes, groups, seed, relatives)[1]).any():
        raise InputError(_TOO_FEW)
    return held


def hold_out_pool(
    pool: Sequence[Picture], groups: Groups, relatives: Relatives | None = None
) -> np.ndarray:
    """Like `hold_out`, by a hash of the names, so that a pool that grows keeps its parts."""
    held, whole, shares = set(), [], np.full((len(pool), 1), 1 / len(pool))
    for places, is_clip in _members(pool, groups, relatives, shares):
        if is_clip and len(places) / len(pool) > _LONG / _PARTS:
            held.update(places[-math.ceil(len(places) / _PARTS) :])
        else:
            whole.append(places)
    for places in sorted(whole, key=lambda places: fingerprint(pool[places[0]].name)):
        if len(held) + len(places) / 2 <= len(pool) / _PARTS:
            held.update(places)
    if not held:
        smallest = min(whole, key=len)
        held.update(smallest)
    if len(held) == len(pool):
        raise InputError(_TOO_FEW)
    return np.isin(np.arange(len(pool)), [*held])


def group_of(picture: Picture, groups: Groups) -> str | None:
    """Return the group of the longest stretch of the picture's path that the table lists."""
    parts = _key(picture.source).split("/") if groups else []
    stretches = ("/".join(parts[i:end]) for end in range(len(parts), 0, -1) for i in range(end))
    return next((groups[stretch] for stretch in stretches if stretch in groups), None)


class _Side(NamedTuple):
    """Pictures with their signatures. Masks are bool (pictures,), each under its reason."""

    pictures: list[Picture]
    signatures: np.ndarray

    @classmethod
    def of(cls, pictures: Sequence[Picture], folder: Path) -> "_Side":
        return cls(list(pictures), signatures_of(pictures, folder))

    def take(self, chosen: np.ndarray) -> "_Side":
        return _Side([*compress(self.pictures, chosen)], self.signatures[chosen])

    def relatives(self, bursts: Mapping[str, str]) -> Relatives:
        return relatives_of(*self, bursts)

    def giving_away(self, test: "_Side", margin: int = 0) -> dict[str, np.ndarray]:
        """Mask the test pictures themselves, their copies, and the frames among them."""
        places = {picture.place for picture in test.pictures}
        return {
            "a test picture too": np.array([p.place in places for p in self.pictures], bool),
            BESIDE_TEST: among_frames(self.pictures, test.pictures, margin),
            COPY_OF_TEST: copies_of(*self, *test),
        }

    def in_bursts_of(self, test: "_Side", bursts: Mapping[str, str]) -> np.ndarray:
        """Mask the pictures that share a short burst with a test picture, or follow one."""
        both = _Side(self.pictures + test.pictures, np.append(self.signatures, test.signatures))
        relatives, count = both.relatives(bursts), len(self.pictures)
        kin, is_test = relatives.groups, np.arange(relatives.count) >= count
        shared = np.isin(kin, kin[is_test]) & (np.bincount(kin)[kin] <= _BURST)
        return (shared | relatives.bordering(is_test))[:count]

    def cut(
        self,
        held: np.ndarray,
        relatives: Relatives,
        record: SplitRecord,
        noun: str,
        tied: np.ndarray | bool = False,
    ) -> tuple["_Side", "_Side"]:
        """Return the rest and the `held`, without the `tied` and what lies at the cut of a run."""
        record.count_related(relatives, noun)
        rest, test = self.take(~held), self.take(held)
        masks = rest.giving_away(test, _MARGIN)
        masks[BESIDE_TEST] |= (relatives.bordering(held) | tied)[~held]
        parted = np.isin(relatives.groups, relatives.groups[held])[~held]
        if parted.any():
            record.sentences.append(
                "The test pictures are stretches of footage that also trains, so the figures hold "
                "for that scene. Give other footage as --test to measure on a new one."
            )
        if masks[COPY_OF_TEST].mean() > 0.5:  # a still scene, not copies
            del masks[COPY_OF_TEST]
        return rest.without(masks, record, noun), test

    def without(self, masks: Mapping[str, np.ndarray], record: SplitRecord, noun: str) -> "_Side":
        kept = np.ones(len(self.pictures), bool)
        for reason, mask in masks.items():
            record.leave_out([p.place for p in compress(self.pictures, mask & kept)], noun, reason)
            kept &= ~mask
        return self.take(kept)


def _hold_out_fairly(
    boxes: BoxSet, groups: Groups, seed: int, relatives: Relatives, steering: Mapping[str, str]
) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of what to test on, and of what is tied to that and so cannot train.

    Steered pictures give way to the blind, as far as each class stays on both sides.
    """
    usual, count = hold_out(boxes, groups, seed, relatives), len(boxes.pictures)
    marks = np.array([steering.get(picture.source, "") for picture in boxes.pictures])
    kin, real = np.zeros(count, int), boxes.boxes[~boxes.boxes["ignore"]]
    if STEERED in marks:
        members = _members(boxes.pictures, groups, relatives, np.full((count, 1), 1 / count))
        for number, (places, _) in enumerate(members):
            kin[places] = number
        fair = usual & (marks != STEERED)
        for held in fair | (marks == BLIND), fair:
            taken = np.isin(kin, kin[held])
            sides = (real["label"][side[real["picture"]]].nunique() for side in (held, ~taken))
            if min(sides) == real["label"].nunique() and taken.mean() <= _MOST_TAKEN:
                return held, taken & ~held
    return usual, np.zeros(count, bool)


def _folds(
    boxes: BoxSet, count: int, groups: Groups, seed: int, relatives: Relatives | None
) -> np.ndarray:
    """Return folds without gaps. The last has the end of each clip that is cut."""
    counts = np.zeros((len(boxes.pictures), len(boxes.classes) + 1))
    counts[:, -1] = 1
    real = boxes.boxes[~boxes.boxes["ignore"]]
    np.add.at(counts, (real["picture"], np.searchsorted(boxes.classes, real["label"])), 1)
    shares = counts / np.maximum(counts.sum(axis=0), 1)

    folds, loads = np.zeros(len(counts), int), np.zeros((count, counts.shape[1]))
    whole = []
    for places, is_clip in _members(boxes.pictures, groups, relatives, shares):
        if is_clip and shares[places].sum(axis=0).max() > _LONG / count:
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


def _with_gaps(
    pictures: Sequence[Picture], folds: np.ndarray, relatives: Relatives | None
) -> np.ndarray:
    """Mark the `_MARGIN` before each cut in a clip, but no more than a quarter of a stretch."""
    moments = sorted((m, place) for place, p in enumerate(pictures) if (m := moment_of(p)))
    stretches = [[*own] for _, own in groupby(moments, lambda m: (m[0][0], folds[m[1]]))]
    gaps = np.zeros(len(folds), bool)
    for stretch, (((clip, cut), _), *_) in pairwise(stretches):
        for (source, frame), place in stretch[len(stretch) - len(stretch) // 4 :]:
            gaps[place] = source == clip and cut - frame <= _MARGIN
    if relatives is not None:  # photos in a row, which have no frame numbers
        is_photo = np.array([moment_of(picture) is None for picture in pictures], bool)
        for later in np.unique(folds):
            gaps |= relatives.bordering(folds == later) & (folds < later) & is_photo
    return np.where(gaps, GAP, folds)


def _of_classes(labelled: BoxSet, classes: Sequence[str]) -> BoxSet:
    return concatenate([labelled.of_class(name) for name in classes])


def _unlabelled(pictures: Sequence[Picture]) -> BoxSet:
    return BoxSet(pictures, pd.DataFrame())


def _check_labels(rest: BoxSet, classes: Sequence[str]) -> None:
    for name in classes:
        if rest.of_class(name, required=False).boxes["ignore"].all():
            raise InputError(
                f"Every labelled {name} is on a picture that is kept for testing, or on a copy or "
                "neighbouring frame of one. Label more, or give a --test set apart from --labelled."
            )


def _members(
    pictures: Sequence[Picture], groups: Groups, relatives: Relatives | None, shares: np.ndarray
) -> list[tuple[list[int], bool]]:
    """Return the places of what stays together, and whether they are one clip's, in its order.

    Relatives that hold most of a column of `shares` are cut into stretches, and their clips parted.
    """
    keys = []
    for picture in pictures:
        group, moment = group_of(picture, groups), moment_of(picture)
        keys.append(
            (group or (moment[0] if moment else picture.source), bool(moment and not group))
        )
    if groups and {key for key, _ in keys}.isdisjoint(groups.values()):
        raise InputError(f"--groups lists none of the pictures, such as {pictures[0].name}.")
    kin = units = pd.factorize(pd.Series(keys))[0]
    is_clip = np.array([clip for _, clip in keys], bool)
    if relatives is not None:
        relatives = relatives.joined(units)
        kin, totals = relatives.groups, np.zeros(shares.shape)
        np.add.at(totals, kin, shares)
        if (large := totals.max(axis=1)[kin] > _MOST).any():
            parts = np.where(is_clip, units + len(kin), relatives.stretches)
            kin = np.where(large, parts + len(kin), kin)
    members = defaultdict(list)
    for place, picture in enumerate(pictures):
        members[kin[place]].append(((moment_of(picture) or ("", 0))[1], place))
    ordered = ([place for _, place in sorted(own)] for own in members.values())
    return [(own, is_clip[own[0]] and (units[own] == units[own[0]]).all()) for own in ordered]


def _key(name: str) -> str:
    return fold(without_suffix(name.replace("\\", "/").removeprefix("./").rstrip("/")))
