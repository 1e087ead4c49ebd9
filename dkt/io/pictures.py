"""Photos and frames of clips, listed, cut into batches and decoded in one way."""

import filecmp
import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

import numpy as np
from PIL import ExifTags, Image

from dkt.core.errors import (
    InputError,
    LeftOut,
    ReadError,
    leave_out,
    leave_out_unreadable,
    record_left_out,
)
from dkt.core.text import fold, safe_name
from dkt.io.images import SUFFIXES, image_size, is_image, read_image
from dkt.io.paths import (
    Location,
    absolute,
    is_file,
    is_folder,
    list_files,
    open_binary,
    read_bytes,
    stamp,
)
from dkt.io.remote import is_remote
from dkt.io.video import VIDEO_SUFFIXES, Position, frame_size, index_clip, read_frames

EVERY_FRAME = slice(None)
_COPIED_FORMATS = {"JPEG": ".jpg", "PNG": ".png"}
_PAUSE_SECONDS = 0.5  # before a clip that the system did not deliver is tried again
_MOST_FOLDERS_COMPARED = 4
_BYTES_COMPARED = 2**22


@dataclass(frozen=True, slots=True)
class Picture:
    """A photo, or one frame of a clip."""

    source: str
    """The absolute path or the URL of the photo or clip."""
    frame: int | None
    """The frame's number, from 0. None for a photo."""
    name: str
    """The path of the photo or clip inside the folder that the user named, or its file name."""
    position: Position | None = field(default=None, compare=False, repr=False)
    """Saves whoever decodes the frame from indexing its clip again."""
    stored_bytes: int | None = field(default=None, compare=False, repr=False)
    """The size of its file when the store that lists it was written."""

    def __str__(self) -> str:
        return self.name if self.frame is None else f"{self.name} frame {self.frame}"

    @property
    def place(self) -> str:
        """What tells it from all other pictures: its source, and its frame if it is one."""
        return self.source if self.frame is None else f"{self.source} frame {self.frame}"

    @property
    def stem(self) -> str:
        """A name without folders or extension, such as ``street_clip_000120``."""
        stem = without_suffix(self.name).replace("/", "_")
        return stem if self.frame is None else f"{stem}_{self.frame:06d}"


def list_pictures(
    inputs: Location | Iterable[Location], frames: slice = EVERY_FRAME
) -> list[Picture]:
    """List photos, clips and folders of both, at any depth.

    `frames` selects from each clip. Where there is no clip, it selects from each folder's photos,
    in the order of their numbers. A clip in a folder that cannot be read is reported and left out.
    """
    names: dict[str, str] = {}
    taken: set[str] = set()
    for given in [inputs] if isinstance(inputs, str | os.PathLike) else inputs:
        for source, name in _media(absolute(given)).items():
            if source not in names:
                names[source] = _distinct(name, source, taken)
                taken.add(names[source])
    pictures = []
    for source, name in names.items():
        try:
            pictures += (
                list_frames(source, name) if is_clip(source) else [Picture(source, None, name)]
            )
        except InputError as error:
            if len(names) == 1:
                raise
            leave_out_unreadable(source, error)
    return [pictures[place] for place in select_frames(pictures, frames)]


def list_frames(source: str, name: str) -> list[Picture]:
    """List every frame of a clip."""
    return [Picture(source, position.number, name, position) for position in index_clip(source)]


def select_frames(pictures: Sequence[Picture], frames: slice) -> list[int]:
    """Return the places of the pictures that `frames` selects, as `list_pictures` describes."""
    if frames == EVERY_FRAME:
        return list(range(len(pictures)))
    if frames.step is not None and frames.step < 1:
        raise InputError(f"The step of a frame range is {frames.step}. Make it 1 or more.")
    clips, folders = defaultdict(list), defaultdict(list)
    for place, picture in enumerate(pictures):
        if picture.frame is None:
            folders[picture.source.rpartition("/")[0]].append(place)
        else:
            clips[picture.source].append(place)
    chosen = []
    for places in clips.values():
        wanted = range(max(pictures[place].frame or 0 for place in places) + 1)[frames]
        chosen += [place for place in places if pictures[place].frame in wanted]
    for places in folders.values():
        ordered = sorted(places, key=lambda place: _natural_order(pictures[place].name))
        chosen += ordered if clips else ordered[frames]
    if pictures and not chosen:
        text = ":".join("" if n is None else str(n) for n in (frames.start, frames.stop))
        longest = max(map(len, [*clips.values(), *folders.values()]))
        raise InputError(
            f"The frame range {text} selects nothing from {pictures[0].source}: "
            f"there are {longest:,} frames, numbered from 0."
        )
    return sorted(chosen)


def batches(pictures: Iterable[Picture], size: int = 32) -> list[list[Picture]]:
    """Cut pictures, in order, into batches that can be decoded independently.

    A batch holds `size` photos, or frames of one clip: it ends at the first keyframe after
    `size` of them, so that no frame is decoded twice.
    """
    result: list[list[Picture]] = []
    for clip, run in groupby(pictures, key=_clip_of):
        result.append([])
        listed = list(run)
        starts = _keyframes(listed) if clip else range(len(listed))
        for place, picture in enumerate(listed):
            if len(result[-1]) >= size and starts[place] != starts[place - 1]:
                result.append([])
            result[-1].append(picture)
    return result


def decode(pictures: Iterable[Picture]) -> Iterator[tuple[Picture, np.ndarray, float]]:
    """Yield each picture, its upright RGB pixels, and its time in seconds (NaN for a photo).

    Neighbouring frames of one clip come in rising order. A picture that cannot be decoded is
    left out, and counted.
    """
    for clip, run in groupby(pictures, key=_clip_of):
        if clip is not None:
            yield from _decode_frames(clip, list(run))
            continue
        for picture in run:
            try:
                yield picture, read_image(picture.source), np.nan
            except InputError as error:
                leave_out_unreadable(picture.place, error)


def picture_size(picture: Picture) -> tuple[int, int]:
    """Return the width and height of what `decode` gives."""
    return image_size(picture.source) if picture.frame is None else frame_size(picture.source)


def match_pictures(
    pictures: Sequence[Picture], among: Sequence[Picture], *, by_number: bool = True
) -> np.ndarray:
    """Return the place of each picture `among` others, or -1.

    Two tools rarely name a picture alike. So pictures match by file, or else by name without case
    or extension, or else by the last folders and file name, or else by file name alone, or else,
    where each side is a single clip, `by_number` of the frame. A name that fits several pictures
    matches none.
    """
    if tuple(pictures) == tuple(among):
        return np.arange(len(among))
    keys: list[Callable[[Picture], Hashable]] = [
        lambda picture: (picture.source, picture.frame),
        lambda picture: fold(unquote(picture.stem)),  # As `safe_name` may have written it.
        *(partial(_tail, folders=count) for count in range(_MOST_FOLDERS_COMPARED, 0, -1)),
        lambda picture: fold(Picture("", picture.frame, picture.name.rpartition("/")[2]).stem),
    ]
    sides = [{_clip_of(picture) for picture in side} for side in (pictures, among)]
    clips = set.union(*sides) - {None}
    unnamed = any(not is_clip(str(clip)) for clip in clips)
    if by_number and all(len(side) == 1 for side in sides) and (unnamed or len(clips) == 2):
        keys.append(_frame_of)
    places, taken = np.full(len(pictures), -1), set[int]()
    for key in keys:
        if len(taken) == min(len(pictures), len(among)):
            break
        mine, theirs = _unique(map(key, pictures)), _unique(map(key, among))
        for shared in mine.keys() & theirs.keys():
            if places[mine[shared]] < 0 and theirs[shared] not in taken:
                places[mine[shared]] = theirs[shared]
                taken.add(theirs[shared])
    return places


def are_other_files(first: Picture, second: Picture) -> bool:
    """Whether both files are here and differ. A still may stand for a clip's frame."""
    if first.frame != second.frame or first.source == second.source:
        return False
    if is_remote(first.source) or is_remote(second.source):
        return _objects_differ(first.source, second.source)
    paths = Path(first.source), Path(second.source)
    return all(map(Path.is_file, paths)) and not filecmp.cmp(*paths, shallow=False)


def _objects_differ(first: str, second: str) -> bool:
    """Files of one size are compared by their starts, since a clip is too long to fetch."""
    one, other = stamp(first), stamp(second)
    if not (one and other) or one == other:
        return False
    if str(one[0]) != str(other[0]):
        return True
    with open_binary(first) as ours, open_binary(second) as theirs:
        return ours.read(_BYTES_COMPARED) != theirs.read(_BYTES_COMPARED)


def as_frames(photos: Sequence[Picture]) -> dict[int, Picture]:
    """Number photos as frames: by their names if those count from 1, as MOT's do, else in order."""
    named = {frame: photo for photo in photos if (frame := _frame_of(photo)) >= 0}
    if len(named) == len(photos):
        return dict(sorted(named.items()))
    return dict(enumerate(sorted(photos, key=lambda photo: _natural_order(photo.name))))


def moment_of(picture: Picture) -> tuple[str, int] | None:
    """Return the clip and the number of a frame. MOT's folders called ``img1`` count as clips."""
    if picture.frame is not None:
        return picture.source, picture.frame
    folder, _, file = picture.source.rpartition("/")
    frame = _frame_of(Picture(picture.source, None, file))
    return (folder, frame) if folder.lower().endswith("/img1") and frame >= 0 else None


def is_clip(name: str) -> bool:
    """Whether a file's extension is one of video."""
    return name.lower().endswith(VIDEO_SUFFIXES)


def without_suffix(name: str) -> str:
    """Return a name without the extension of a photo or clip, if it has one."""
    known = is_clip(name) or name.lower().endswith(SUFFIXES)
    return name.rpartition(".")[0] if known else name


def _distinct(name: str, source: str, taken: set[str]) -> str:
    """Tell namesakes apart, within their subfolder: ``b/car/1.jpg`` becomes ``car/b_1.jpg``."""
    folder, slash, file = name.rpartition("/")
    above = source.removesuffix(f"/{name}").split("/")
    while folder + slash + file in taken:
        file = f"{above.pop() if above else ''}_{file}"
    return folder + slash + file


def _natural_order(name: str) -> list[str | int]:
    """Return a key that sorts ``2.jpg`` before ``10.jpg``."""
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"(\d+)", name))]


def _media(location: str) -> dict[str, str]:
    """Return the photos and clips at a location, with their names."""
    if is_folder(location):
        files = sorted(path for path in list_files(location) if is_clip(path) or is_image(path))
        if not files:
            raise InputError(f"{location} holds no images or clips. Check the path.")
        return {path: path[len(location) :].lstrip("/") for path in files}
    if not is_file(location):
        raise InputError(f"{location} does not exist. Check the path.")
    if not (is_clip(location) or is_image(location)):
        raise InputError(f"{location} is not an image or a clip, by its extension or content.")
    return {location: PurePosixPath(location).name}


def _clip_of(picture: Picture) -> str | None:
    return None if picture.frame is None else picture.source


def _frame_of(picture: Picture) -> int:
    """Return the frame that a picture is, or that a name like 000001.jpg stands for, or -1."""
    if picture.frame is not None:
        return picture.frame
    stem = without_suffix(picture.name.rpartition("/")[2])
    return int(stem) - 1 if stem.isdecimal() and len(stem) < 8 else -1


def _tail(picture: Picture, folders: int) -> Hashable:
    return *fold(without_suffix(picture.source)).split("/")[-1 - folders :], picture.frame


def _positions(frames: Sequence[Picture]) -> list[Position]:
    """Return where frames of one clip are. Those past its end are passed over."""
    if all(frame.position for frame in frames):
        return [frame.position for frame in frames if frame.position]
    index = index_clip(frames[0].source)
    return [index[n] for frame in frames if (n := frame.frame or 0) < len(index)]


def _keyframes(frames: Sequence[Picture]) -> Sequence[int]:
    """Return where the decoding of each frame starts. One that cannot be found stands alone."""
    try:
        starts = {position.number: position.keyframe for position in _positions(frames)}
    except InputError:  # `decode` counts them
        starts = {}
    return [starts.get(number, number) for number in (frame.frame or 0 for frame in frames)]


def _decode_frames(
    clip: str, frames: Sequence[Picture]
) -> Iterator[tuple[Picture, np.ndarray, float]]:
    wanted = {frame.frame: frame for frame in frames}
    for is_last_try in False, True:
        try:
            for position, rgb in read_frames(clip, sorted(_positions(list(wanted.values())))):
                yield wanted.pop(position.number), rgb, position.seconds
        except InputError as error:
            retry = error.source if isinstance(error, ReadError) else ""
            if retry and wanted and not is_last_try and stamp(clip):
                time.sleep(_PAUSE_SECONDS)
                continue
            record_left_out(
                LeftOut(frame.place, "unreadable", "" if n else str(error), retry)
                for n, frame in enumerate(wanted.values())
            )
        else:
            leave_out((frame.place for frame in wanted.values()), "damaged, or past the clip's end")
        return


def _unique(keys: Iterable[Hashable]) -> dict[Hashable, int]:
    groups = defaultdict(list)
    for place, key in enumerate(keys):
        groups[key].append(place)
    return {key: places[0] for key, places in groups.items() if len(places) == 1}


def file_stems(pictures: Iterable[Picture]) -> dict[Picture, str]:
    """Return a harmless stem for each picture, all different even where case does not count."""
    stems, counts = {}, dict[str, int]()
    for picture in pictures:
        stem = safe_name(picture.stem.encode(errors="replace")[-200:].decode(errors="ignore"))
        counts[fold(stem)] = count = counts.get(fold(stem), 0) + 1
        stems[picture] = stem if count == 1 else f"{stem}%{count}%"
    return stems


def save_pictures(pictures: Iterable[Picture], folder: Path) -> dict[Picture, Path]:
    """Put each picture that can be read in a flat folder, and return where.

    Plain JPEG and PNG files are copied. All else is decoded, so that a tool that knows nothing of
    video or EXIF shows the pixels that the boxes belong to.
    """
    stems, files = file_stems(pictures), {}
    if stems:
        folder.mkdir(parents=True, exist_ok=True)
    for picture, stem in stems.items():
        if picture.frame is None and (suffix := _plain_suffix(picture.source)):
            files[picture] = folder / f"{stem}{suffix}"
            files[picture].write_bytes(read_bytes(picture.source))
    for picture, rgb, _ in decode([picture for picture in stems if picture not in files]):
        files[picture] = folder / f"{stems[picture]}.jpg"
        save_jpeg(rgb, files[picture])
    return {picture: files[picture] for picture in stems if picture in files}


def save_jpeg(rgb: np.ndarray, file: Path) -> None:
    """Write pixels with little loss."""
    Image.fromarray(rgb).save(file, "JPEG", quality=95)


def _plain_suffix(source: str) -> str | None:
    try:
        with open_binary(source) as file, Image.open(file, formats=list(_COPIED_FORMATS)) as image:
            upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
            plain = upright and image.mode in ("RGB", "L")
            return _COPIED_FORMATS.get(image.format or "") if plain else None
    except (OSError, SyntaxError, Image.DecompressionBombError):
        return None
