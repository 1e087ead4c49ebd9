"""From what a file says to a `BoxSet`: the same search for pictures and repairs for all formats."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd
from PIL import ExifTags

from dkt.core.boxes import CORNERS, areas, clip
from dkt.core.errors import InputError, leave_out, leave_out_unreadable
from dkt.core.text import fold, some, tidy
from dkt.io.annotations.box_set import BoxSet
from dkt.io.annotations.media import Media, without_host
from dkt.io.annotations.records import (
    EVERY_CLASS,
    MAX_FRACTION,
    MAX_FRAME,
    Box,
    Entry,
    Labels,
    Mark,
    Names,
    folder_of,
    without_gaps,
)
from dkt.io.images import open_image
from dkt.io.paths import is_file
from dkt.io.pictures import (
    Picture,
    picture_size,
    select_frames,
)

logger = logging.getLogger(__name__)

MAX_ABSENT_FRAMES = 200_000
"""How many frames without a box may be listed for absent clips, besides 10 for each with one."""

_LONG_GAP = 10  # frames
_FAR = 1e6

Placed = dict[Picture, list[Entry]]


def assemble(
    labels: Labels,
    format: str,
    named: str,
    *,
    images: str | None,
    among: Sequence[Picture],
    frames: slice,
    need_images: bool,
) -> BoxSet:
    """Find each entry's picture, bring its boxes into that picture's pixels, and say how."""
    labels = _with_units(labels)
    media = Media(
        labels.path, named, images, among if labels.fractions else (), is_own=labels.is_own
    )
    notes = list(labels.notes)
    photos, absent_photos = _place_photos(labels, media, notes)
    listed = list(photos | absent_photos)
    of_clips = labels.spans or any(entry.frame is not None for entry in labels.entries)
    wanted = select_frames([] if of_clips else listed, frames)
    stills, absent_stills = _place_frames(labels, media, frames, notes)
    placed, absent = photos | stills, absent_photos | absent_stills
    chosen = list(placed | absent) if of_clips else [listed[place] for place in wanted]
    lost = {p for p, entries in absent.items() if need_images or _needs_size(labels, entries)}
    if lost and not placed:
        names = some(dict.fromkeys(picture.name for picture in absent))
        raise InputError(
            f"The pictures of {labels.path} ({names}) are not in or near {media.home}. "
            "Give the images or the clip as the set, and this as its labels."
        )
    leave_out(dict.fromkeys(p.source for p in chosen if p in lost), "labelled, but missing")
    leave_out(map(without_host, labels.unlabelled), "listed, but not labelled")
    kept = {p: placed[p] if p in placed else absent[p] for p in chosen if p not in lost}
    found = _boxes(labels, kept, absent, need_images, notes)
    logger.info("Read %s as %s", labels.path, _summary(found, format, notes))
    return found


def _with_units(labels: Labels) -> Labels:
    """Take corners for fractions if all are that small, and not all whole."""
    if labels.fractions is not None:
        return labels
    corners = np.array([box[1:5] for entry in labels.entries for box in entry.boxes])
    if corners.size and corners.max() <= MAX_FRACTION and (corners % 1).any():
        return replace(labels, fractions=True, notes=[*labels.notes, "in fractions"])
    return labels


def _needs_size(labels: Labels, entries: list[Entry]) -> bool:
    return bool(labels.fractions) and any(entry.boxes and not entry.size for entry in entries)


def _place_photos(labels: Labels, media: Media, notes: list[str]) -> tuple[Placed, Placed]:
    """Return the photos that were found, and stand-ins for the others."""
    entries = [entry for entry in labels.entries if entry.frame is None]
    owned = media.photos(entry.names for entry in entries)
    placed: Placed = defaultdict(list)
    absent: Placed = defaultdict(list)
    for entry in entries:
        if picture := owned.get(entry.names):
            placed[picture].append(entry)
        else:
            absent[media.stand_in(entry.names)].append(entry)
    sources = dict.fromkeys(picture.source for picture in placed)
    empty = []
    folders = [] if labels.whole_folders is False else map(folder_of, sources)
    for folder in dict.fromkeys(folders):
        photos = media.photos_in(folder)
        others = [photo for photo in photos if photo.source not in sources]
        # Somebody who works through a folder and stops leaves the last photos, or most of them.
        stopped = len(others) >= 5 and others == photos[-len(others) :]
        if not labels.whole_folders and (stopped or 3 * len(others) > 2 * len(photos)):
            leave_out((photo.source for photo in others), "in a folder that is partly labelled")
        else:
            empty += others
    if empty:
        notes.append(f"{len(empty):,} photos without a file of labels are empty")
        placed.update((photo, []) for photo in empty)
    return dict(placed), dict(absent)


def _place_frames(
    labels: Labels, media: Media, wanted: slice, notes: list[str]
) -> tuple[Placed, Placed]:
    """Return the labelled frames that are `wanted`: those found, and stand-ins for the others."""
    clips: dict[Names, dict[int, list[Entry]]] = {names: {} for names in labels.spans}
    for entry in labels.entries:
        if entry.frame is not None:
            clips.setdefault(entry.names, {}).setdefault(entry.frame, []).append(entry)
    placed: Placed = {}
    absent: Placed = {}
    alone = len(clips) == 1 and all(entry.frame is not None for entry in labels.entries)
    room = MAX_ABSENT_FRAMES + 10 * sum(map(len, clips.values()))
    for names, entries in clips.items():
        frames = media.frames(names, alone=alone)
        spans = labels.spans.get(names, ())
        if spans is None:
            whole = is_file(f"{names[-1]}/seqinfo.ini")  # MOTChallenge labels whole sequences.
            spans = _labelled_spans(entries, slice(0, MAX_FRAME) if whole else wanted)
            if len(clips) == 1 and entries:
                step = f", every {spans[0].step}" if spans and spans[0].step > 1 else ""
                notes.append(f"boxes on frames {min(entries):,} to {max(entries):,}{step}")
            if len(spans) > 1:
                notes.append(f"labelling stops at frame {spans[0].stop:,} and starts again")
        stated = [span.stop for span in labels.spans.get(names) or () if span.stop < MAX_FRAME]
        end = max(frames) + 1 if frames else max([max(entries, default=0) + 1, *stated])
        choice = range(end)[wanted]
        parts = [_common(span, choice) for span in spans]
        if frames is None and (room := room - sum(map(len, parts))) < 0:
            raise InputError(
                f"{labels.path} covers {end:,} frames of a clip that is not here, which is past "
                f"the limit of {MAX_ABSENT_FRAMES:,}. Give the clip as the set, or a frame range."
            )
        numbers = sorted({n for n in entries if n in choice}.union(*parts))
        if frames is None:
            clip = media.stand_in(names)
            for n in numbers:
                absent.setdefault(Picture(clip.source, n, clip.name), []).extend(entries.get(n, []))
            continue
        late = (n for n in entries if n not in frames and n in range(MAX_FRAME)[wanted])
        leave_out((f"{names[0]} frame {n}" for n in late), "labelled, but not in its clip")
        for n in filter(frames.__contains__, numbers):
            placed.setdefault(frames[n], []).extend(entries.get(n, []))
    if clips and not (placed or absent):
        last = max((max(entries, default=0) for entries in clips.values()), default=0)
        raise InputError(
            f"The clip and the frame range hold none of the frames that {labels.path} labels, "
            f"which end at {last:,}. Check both; frames are numbered from 0."
        )
    return placed, absent


def _labelled_spans(entries: Mapping[int, list[Entry]], wanted: slice) -> list[range]:
    """Return the frames that somebody labelled, to judge by those that have a box.

    Objects stay in view, so if most frames with a box are followed by one without, the others were
    skipped. Nor does anything show that frames before the first box or after the last were
    looked at, unless the user asks for them.
    """
    if not (frames := sorted(entries)):
        return [range(MAX_FRAME)]
    gaps = np.diff(frames)
    if 2 * (gaps == 1).sum() >= len(gaps):
        start = frames[0] if wanted.start is None else 0
        stop = frames[-1] + 1 if wanted.stop is None else MAX_FRAME
        skipped = [range(a + 1, b) for a, b in pairwise(frames) if _is_skipped(entries, a, b)]
        return without_gaps(range(start, stop), skipped)
    step = int(np.gcd.reduce(gaps))
    regular = step > 1 and 2 * (gaps == step).sum() > len(gaps)
    return [range(frames[0], frames[-1] + 1, step)] if regular else []


def _is_skipped(entries: Mapping[int, list[Entry]], last: int, following: int) -> bool:
    """Whether the labeller jumped from one frame to another, rather than found nothing between.

    Objects leave and come one by one. So a long gap, or one beside a lone frame, is a jump if it
    cuts through a track, or if several objects vanish or appear at once.
    """
    gap, lone = following - last - 1, last - 1 not in entries or following + 1 not in entries
    if gap < (1 if lone else _LONG_GAP):
        return False
    before, after = ([t for e in entries[n] for t in e.tracks] for n in (last, following))
    return len(before) > 1 or len(after) > 1 or (before == after and min(before, default=-1) >= 0)


def _common(first: range, second: range) -> range:
    """Return the numbers in both of two rising ranges."""
    ahead = first[len(range(first.start, second.start, first.step)) :]
    start = next((n for n in ahead[: second.step] if n in second), None)
    stop, step = min(first.stop, second.stop), int(np.lcm(first.step, second.step))
    return range(0) if start is None else range(start, stop, step)


def _boxes(
    labels: Labels, kept: Placed, absent: Placed, need_images: bool, notes: list[str]
) -> BoxSet:
    """Return the pictures that can be used, with their boxes."""
    pictures: list[Picture] = []
    rows: list[tuple[object, ...]] = []
    covers: list[tuple[int, str]] = []
    unboxed = []
    for picture, entries in kept.items():
        boxes = [box for entry in entries for box in entry.boxes]
        marked = [m.label for entry in entries for m in entry.marks if not _has_box(m, boxes)]
        if marked and not boxes:
            unboxed.append(picture.source if picture.frame is None else picture)
            continue
        claim = next((entry.size for entry in entries if entry.size), None)
        size = claim if labels.fractions else None
        try:
            size = picture_size(picture) if boxes and picture not in absent else size
        except InputError as error:
            if need_images or _needs_size(labels, entries):
                leave_out_unreadable(picture.source, error)
                continue
        size = size or (np.nan, np.nan)
        rows += [(len(pictures), *box, *size, *(claim or size)) for box in boxes]
        covers += [(len(pictures), label) for label in dict.fromkeys(marked)]
        pictures.append(picture)
    leave_out(unboxed, "has objects without a box")
    table = pd.DataFrame(rows, columns=["picture", *Box._fields, "w", "h", "given_w", "given_h"])
    table = _repair(table, pictures, labels, notes)
    if covers:
        notes.append(f"{len(covers):,} objects without a box make their class ignored there")
        whole = table.drop_duplicates("picture").set_index("picture")[["w", "h"]].fillna(_FAR)
        cover = pd.DataFrame(covers, columns=["picture", "label"]).join(whole, on="picture")
        far = {"x2": cover["w"].fillna(_FAR), "y2": cover["h"].fillna(_FAR)}
        table = pd.concat([table, cover.assign(x1=0.0, y1=0.0, **far, ignore=True, crowd=True)])
    bursts = {p.source: entry.burst for p in pictures for entry in kept[p] if entry.burst}
    table = _one_spelling(_for_every_class(table, labels.declared))
    declared = tuple(dict.fromkeys(map(tidy, labels.declared)))
    steering = {p.source: entry.steering for p in pictures for entry in kept[p] if entry.steering}
    stated = labels.thresholds, bursts, steering
    return BoxSet(pictures, table, declared, labels.nameless, None, *stated)


def _has_box(mark: Mark, boxes: Iterable[Box]) -> bool:
    """Whether a point lies in a box, as keypoints do, or a class without a place has a box."""
    if np.isnan(mark.x):
        return any(fold(box.label) == fold(mark.label) for box in boxes)
    return any(b.x1 <= mark.x <= b.x2 and b.y1 <= mark.y <= b.y2 for b in boxes)


def _for_every_class(boxes: pd.DataFrame, declared: Sequence[str]) -> pd.DataFrame:
    """Repeat, for each class, the regions that are ignored for all."""
    shared = boxes["label"] == EVERY_CLASS
    if not shared.any():
        return boxes
    classes = dict.fromkeys(boxes["label"][~shared]) or dict.fromkeys(declared)
    copies = [boxes[shared].assign(label=label) for label in classes]
    return pd.concat([boxes[~shared], *copies]).sort_values("picture", kind="stable")


def _one_spelling(boxes: pd.DataFrame) -> pd.DataFrame:
    """Give labels that differ only in case their most common spelling."""
    counts = Counter(boxes["label"])
    usual: dict[str, str] = {}
    for label in sorted(counts, key=lambda label: (-counts[label], label.swapcase())):
        usual.setdefault(fold(label), tidy(label))
    return boxes.assign(label=boxes["label"].map({name: usual[fold(name)] for name in counts}))


def _repair(
    table: pd.DataFrame, pictures: Sequence[Picture], labels: Labels, notes: list[str]
) -> pd.DataFrame:
    """Order the corners, bring them into pixels and clip them; drop boxes with no area."""
    size, given = (table[pair].to_numpy(float) for pair in (["w", "h"], ["given_w", "given_h"]))
    corners = np.sort(table[CORNERS].to_numpy(float).reshape(-1, 2, 2), axis=1).reshape(-1, 4)
    places = table["picture"].to_numpy()
    if labels.fractions:
        corners *= np.tile(size, 2)
    else:
        odd = np.flatnonzero((size != given).any(axis=1) & ~np.isnan(size[:, 0]))
        groups = pd.DataFrame(np.hstack([given, size])[odd]).groupby([0, 1, 2, 3]).indices
        for rows in (odd[group] for group in groups.values()):
            on = [pictures[place] for place in places[rows]]
            corners[rows], how = _resized(corners[rows], given[rows[0]], size[rows[0]], on)
            notes.append(how)
    inside = np.where(np.isnan(size[:, :1]), corners, clip(corners, *size.T))
    _check_fit(corners, inside, size, labels)
    good = areas(inside) > 0
    if not good.all():
        logger.warning(
            "%s: left out %d of %d boxes, which have no area inside their picture: on %s.",
            *(labels.path, (~good).sum(), len(good)),
            some(pictures[place] for place in pd.unique(places[~good])),
        )
    return table.assign(**dict(zip(CORNERS, inside.T, strict=True)))[good]


def _resized(
    corners: np.ndarray, given: np.ndarray, size: np.ndarray, pictures: Sequence[Picture]
) -> tuple[np.ndarray, str]:
    """Return boxes on pictures of one `size`, for which the labels state another, and a note."""
    fits_given, fits = ((corners[:, 2:] <= 1.05 * sides).all() for sides in (given, size))
    if fits_given and (given == size[::-1]).all():
        turns = {picture: _orientation(picture) for picture in set(pictures)}
        turn = np.array([turns[picture] for picture in pictures])[:, None]
        if (turn >= 5).any():
            xs, ys = corners[:, 1::2], corners[:, ::2]
            xs = np.where((turn == 6) | (turn == 7), size[0] - xs[:, ::-1], xs)
            ys = np.where(turn >= 7, size[1] - ys[:, ::-1], ys)
            upright = np.stack([xs, ys], axis=2).reshape(-1, 4)
            return np.where(turn >= 5, upright, corners), "boxes turned with their photos"
    scale = size / given
    if fits_given and (not fits or abs(scale[0] / scale[1] - 1) < 0.01):
        return corners * np.tile(scale, 2), "boxes scaled to pictures that were resized"
    return corners, "a stated size that is not the picture's is passed over"


def _orientation(picture: Picture) -> int:
    """Return a photo's EXIF orientation. From 5 up, its rows are stored as columns."""
    try:
        with open_image(picture.source) as image:
            return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except InputError:
        return 1


def _check_fit(corners: np.ndarray, inside: np.ndarray, size: np.ndarray, labels: Labels) -> None:
    """Refuse boxes that fit their pictures so badly that they must mean something else."""
    sides = corners[:, 2:] - corners[:, :2]
    if labels.maybe_centres:
        as_centres = abs(corners[:, :2] - size / 2) + sides / 2 <= 0.52 * size
        if as_centres.all() and 4 * (areas(inside) < 0.8 * areas(corners)).sum() > len(corners) > 1:
            raise InputError(
                f"{labels.path}: many boxes leave their picture if x and y are their corner, and "
                "none if they are the centre. Give cx=x,cy=y or x1=x,y1=y as the option ending in "
                "-columns."
            )
        huddled = len(corners) > 2 and corners.max() <= 100.5 and size.max() >= 200
        if huddled and labels.fractions is None and (corners % 1).any():
            raise InputError(
                f"{labels.path}: no box reaches past 100, so the numbers may be percentages. Say "
                "which they are in the header, as in x (%) or x (px)."
            )
    if np.allclose(sides, size) and (corners[:, :2] > 1).any():
        raise InputError(
            f"{labels.path}: each box has its picture's width and height, and leaves it. Give the "
            "boxes' own; in a table, as w=NAME,h=NAME in the option ending in -columns."
        )
    outside = (areas(inside) < areas(corners) / 2).sum()
    if outside >= 5 and 2 * outside > len(corners):
        raise InputError(
            f"{labels.path}: {outside:,} of {len(corners):,} boxes lie mostly outside their "
            "picture. Give the pictures at the size that was labelled, or say what the numbers "
            "are with the option ending in -format or -columns."
        )


def _summary(found: BoxSet, format: str, notes: Sequence[str]) -> str:
    boxes = found.boxes
    counts = boxes["label"][~boxes["ignore"]].value_counts()
    classes = some((f"{label} {count:,}" for label, count in counts.items()), 8)
    extras = {"scored": boxes["score"].notna().sum(), "ignored": boxes["ignore"].sum()}
    kinds = ["no class is named" if found.nameless else classes]
    kinds += [f"{count:,} {kind}" for kind, count in extras.items() if count]
    how = f" ({'; '.join(dict.fromkeys(notes))})" if notes else ""
    return (
        f"{format}{how}: {len(boxes):,} boxes ({'; '.join(filter(None, kinds)) or 'none'}) on "
        f"{len(found.pictures):,} pictures, {len(found.pictures) - boxes['picture'].nunique():,} "
        "of them empty."
    )
