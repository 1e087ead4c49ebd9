"""The relatives among photos and frames, and the pictures that would give test pictures away."""

import os
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

from dkt.core.errors import InputError, leave_out_unreadable
from dkt.detect.units import noun_for, picture_key, resumed_units
from dkt.io.paths import is_folder, open_binary
from dkt.io.pictures import Picture, decode, list_pictures, match_pictures, moment_of
from dkt.learning.relatives import Relatives, find_copies, find_relatives
from dkt.learning.signatures import SIGNATURE, sign, sign_file
from dkt.runtime.checkpoint import Arrays
from dkt.runtime.stage import Stage


def signatures_of(pictures: Sequence[Picture], folder: Path) -> np.ndarray:
    """Return a `SIGNATURE` for each picture, made on the workers and kept in `folder`."""
    signatures = np.zeros(len(pictures), SIGNATURE)
    places = {picture_key(picture): place for place, picture in enumerate(pictures)}
    with Stage("relatives", folder, None, noun=noun_for(pictures)) as stage:
        for part in stage.map(_sign, resumed_units(pictures, stage)):
            wanted = np.array([key in places for key in part["key"]], bool)
            signatures[[places[key] for key in part["key"][wanted]]] = part["signatures"][wanted]
    return signatures


def relatives_of(
    pictures: Sequence[Picture], signatures: np.ndarray, bursts: Mapping[str, str]
) -> Relatives:
    """Return what must stay together, by look, by time and by the labels' own `bursts`."""
    names = [p.source if p.frame is None else f"{p.source}/{p.frame}" for p in pictures]
    given = np.array([bursts.get(picture.source, "") for picture in pictures], object)
    return find_relatives(signatures, names).joined(given)


def copies_of(
    pictures: Sequence[Picture], ours: np.ndarray, test: Sequence[Picture], theirs: np.ndarray
) -> np.ndarray:
    """Return bool (pictures,): which copy a `test` picture, by the signatures of both.

    Two frames can be alike without being copies. So a frame is compared with no frame of its own
    clip, and with none of a clip whose start looks like its end.
    """
    clips = defaultdict(list)
    for place, picture in enumerate(test):
        if picture.frame is not None:
            clips[picture.source].append(place)
    telling = np.ones(len(test), bool)
    for places in clips.values():
        third = max(1, len(places) // 3)
        telling[places] = (find_copies(theirs[places[:third]], theirs[places[-third:]]) < 0).all()
    is_photo = np.array([picture.frame is None for picture in pictures], bool)
    copies = np.zeros(len(pictures), bool)
    copies[is_photo] = find_copies(ours[is_photo], theirs) >= 0
    frames, originals = np.flatnonzero(~is_photo), np.flatnonzero(telling)
    for frame, place in zip(
        frames.tolist(), find_copies(ours[frames], theirs[telling]), strict=True
    ):
        copies[frame] = place >= 0 and pictures[frame].source != test[originals[place]].source
    return copies


def among_frames(pictures: Sequence[Picture], test: Sequence[Picture], margin: int) -> np.ndarray:
    """Return bool (pictures,): the frames from the first test frame of their clip to its last.

    A copy of the clip counts too. The range grows by `margin` frames, or by a quarter if less.
    """
    identify, spans, ranges = cache(_clip_identity), defaultdict(list), {}
    for clip, frame in filter(None, map(moment_of, test)):
        spans[identify(clip)].append(frame)
    for key, frames in spans.items():
        extra = min(margin, (max(frames) - min(frames) + 4) // 4)
        ranges[key] = range(min(frames) - extra, max(frames) + extra + 1)
    moments = map(moment_of, pictures)
    return np.array([bool(m and m[1] in ranges.get(identify(m[0]), ())) for m in moments], bool)


def beside_stills(pictures: Sequence[Picture], test: Sequence[Picture], margin: int) -> np.ndarray:
    """Return bool (pictures,): the frames within `margin` of one that a test photo is named after.

    The margin narrows where it would take over a quarter of a clip.
    """
    stills, beside = [p for p in test if p.frame is None], np.zeros(len(pictures), bool)
    table = pd.DataFrame(
        [(picture.source, picture.frame) for picture in pictures], columns=["clip", "frame"]
    )
    is_twin = table.index.isin(match_pictures(stills, pictures, by_number=False))
    for _, frames in table.dropna().groupby("clip")["frame"]:
        if len(twins := frames[is_twin[frames.index]]):
            reach = min(margin, np.ptp(frames) / len(twins) / 8)
            beside[frames.index] = np.any([abs(frames - twin) <= reach for twin in twins], axis=0)
    return beside


def _sign(batch: Sequence[Picture]) -> Arrays:
    frames = decode(picture for picture in batch if picture.frame is not None)
    signed = {picture_key(picture): sign(rgb) for picture, rgb, _ in frames}
    for photo in (picture for picture in batch if picture.frame is None):
        try:
            signed[picture_key(photo)] = sign_file(photo.source)
        except InputError as error:
            leave_out_unreadable(photo.place, error)
    return {"key": np.array([*signed], str), "signatures": np.array([*signed.values()], SIGNATURE)}


def _clip_identity(source: str) -> tuple[int, int]:
    """A clip's size and a checksum of its start, which a link or a copy shares."""
    if is_folder(source):
        source = list_pictures(source)[0].source
    with open_binary(source) as file:
        return zlib.crc32(file.read(2**20)), file.seek(0, os.SEEK_END)
