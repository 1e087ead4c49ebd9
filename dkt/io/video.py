"""Exact decoding of video: any frames of a clip, upright, each with its number and time.

Containers' own frame counts and frame seeking are unreliable. So a clip is demuxed once, without
decoding, and a frame's number is the rank of its timestamp. A reader then seeks to the keyframe
before a frame and recognises the frame by that timestamp. Only a clip whose timestamps do not give
the order of its frames is decoded to index it.
"""

import errno
import logging
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import lru_cache
from itertools import chain, islice
from typing import Any, NamedTuple, cast

import av
import cv2
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter

from dkt.core.errors import InputError
from dkt.io.images import to_8_bits
from dkt.io.paths import open_binary, read_error, stamp

logger = logging.getLogger(__name__)

# Before version 19, PyAV refuses a clip whose metadata is not UTF-8, unless told otherwise.
_ANY_METADATA: dict[str, Any] = (
    {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
)

VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".wmv", ".asf", ".flv", ".ogv"),
    *(".ts", ".mts", ".m2ts", ".mpg", ".mpeg", ".vob", ".mxf", ".dav"),
    *(".264", ".h264", ".h265", ".hevc", ".mjpeg", ".y4m"),
)
_START_TAGS = ("com.apple.quicktime.creationdate", "creation_time", "date")
_UNSET_YEARS = (1904, 1970)  # in which containers' clocks start
_FRAMES_CHECKED = 4
_FRAMES_SAMPLED = 16
_SLACK_SECONDS = 0.25  # By which a whole clip's packets may end before its stated duration.
_TRANSPORT_PACKET_BYTES = (188, 192, 204)


class Position(NamedTuple):
    """Where a frame is in its clip."""

    number: int
    seconds: float
    """Since the clip's first frame."""
    timestamp: int | None
    """None in a clip whose timestamps do not identify frames, which are then counted."""
    keyframe: int
    """The number of the frame where decoding has to start."""
    seek: int | None
    """The timestamp that leads to that keyframe, or None for the start of the file."""
    rising: bool
    """Whether the clip's timestamps rise from frame to frame."""


def index_clip(source: str) -> tuple[Position, ...]:
    """Return the position of every frame of a clip."""
    return _index(source, stamp(source))


def frame_size(source: str) -> tuple[int, int]:
    """Return the width and height of a clip's upright frames."""
    return _size(source, stamp(source))


def start_time(source: str) -> datetime | None:
    """Return when a clip says that it was recorded, in its zone if it names one."""
    with suppress(InputError), _open(source) as stream:
        tags = {key.lower(): text for key, text in stream.container.metadata.items()}
        for text in (tags.get(key, "").strip() for key in _START_TAGS):
            with suppress(ValueError):
                if ":" in text and (start := datetime.fromisoformat(text)).year not in _UNSET_YEARS:
                    return start
    return None


def read_frames(source: str, wanted: Iterable[Position]) -> Iterator[tuple[Position, np.ndarray]]:
    """Yield frames, wanted in rising order, as upright RGB. Damaged frames are left out."""
    reformatter = VideoReformatter()
    matrix = None
    for position, frame in _find_frames(source, wanted):
        matrix = _display_matrix(frame) if matrix is None else matrix
        yield position, _upright(_to_rgb(frame, reformatter, source), matrix)


def _to_rgb(frame: av.VideoFrame, reformatter: VideoReformatter, source: str) -> np.ndarray:
    try:
        if frame.format.name.startswith("gray16"):  # as thermal cameras record
            grey = to_8_bits(frame.to_ndarray(), _full_scale(source, stamp(source)))
            return cv2.cvtColor(grey, cv2.COLOR_GRAY2RGB)
        return reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray()
    except (av.FFmpegError, OSError):
        raise InputError(
            f"{source} has a colour space that FFmpeg cannot turn into RGB, such as YCgCo, ICtCp "
            "or BT.2020 with constant luminance. Export it again in BT.709."
        ) from None


@lru_cache(maxsize=256)
def _full_scale(source: str, _stamp: object) -> int:
    """Return white for all of a 16-bit grey clip: 10 to 16 bits, as a few of its frames need."""
    index = index_clip(source)
    sample = _find_frames(source, index[:: -(-len(index) // _FRAMES_SAMPLED)])
    top = max((cv2.medianBlur(frame.to_ndarray(), 3).max() for _, frame in sample), default=0)
    return next(white for white in (1023, 4095, 16383, 65535) if top <= white)


@lru_cache(maxsize=256)
def _size(source: str, _stamp: object) -> tuple[int, int]:
    for _, rgb in read_frames(source, index_clip(source)):
        return rgb.shape[1], rgb.shape[0]
    raise InputError(f"{source} has no frame that can be decoded.")


@contextmanager
def _open(source: str) -> Iterator[av.VideoStream]:
    # With no protocol allowed, a playlist that poses as a clip cannot fetch anything.
    options = {"protocol_whitelist": "none"}
    try:
        with (
            open_binary(source) as file,
            av.open(file, "r", container_options=options, **_ANY_METADATA) as clip,
        ):
            stream = clip.streams.best("video")
            if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
                raise InputError(f"{source} cannot be read as video: it has no pictures to decode.")
            stream.codec_context.thread_count = 1
            yield stream
    except (av.FFmpegError, OSError) as error:
        if not isinstance(error, av.FFmpegError) and error.errno != errno.EINVAL:  # an empty file
            raise read_error(source, error) from None
        raise InputError(
            f"{source} cannot be read as video: {error.strerror}. If it plays, convert it to MP4."
        ) from None


def _packets(stream: av.VideoStream, *, every_stream: bool = False) -> Iterator[av.Packet]:
    """Yield packets up to the end of the file, or to where it stops making sense."""
    clip = cast(InputContainer, stream.container)
    with suppress(av.InvalidDataError):
        yield from (p for p in (clip.demux() if every_stream else clip.demux(stream)) if p.size)


def _frames(stream: av.VideoStream, seek: int | None = None) -> Iterator[av.VideoFrame]:
    if seek is not None:
        cast(InputContainer, stream.container).seek(seek, stream=stream)
    for packet in chain(_packets(stream), [None]):
        with suppress(av.InvalidDataError):
            yield from stream.decode(packet)


def _find_frames(
    source: str, wanted: Iterable[Position]
) -> Iterator[tuple[Position, av.VideoFrame]]:
    with _open(source) as stream:
        frames, frame, last = _frames(stream), None, -1
        for position in wanted:
            if position.keyframe > last + 1:
                frames, frame = _frames(stream, position.seek), None
            if position.timestamp is None:
                frame = next(islice(frames, position.number - last - 1, None), None)
            elif frame is None or not _reached(frame, position):
                frame = next((later for later in frames if _reached(later, position)), None)
            last = position.number
            if frame is not None and position.timestamp in (None, frame.pts):
                yield position, frame


def _reached(frame: av.VideoFrame, position: Position) -> bool:
    """Whether the decoder is at a position, or past it because that frame is damaged."""
    if frame.pts is None or position.timestamp is None:
        return False
    return frame.pts >= position.timestamp if position.rising else frame.pts == position.timestamp


@lru_cache(maxsize=8)
def _index(source: str, _stamp: object) -> tuple[Position, ...]:
    stamps, seeks, whole = _demux(source)
    with _open(source) as stream:
        tick, period = float(stream.time_base or 0), 1 / float(stream.guessed_rate or 25)
        frames = (frame.pts for frame in _frames(stream))
        first = list(islice(frames, _FRAMES_CHECKED))
        # AVI numbers its packets in the order of decoding, and raw streams not at all.
        shuffled = stream.container.format.name == "avi" and stream.codec_context.has_b_frames
        rising = bool(first) and first == stamps[: len(first)] and not shuffled
        if not rising:
            stamps = [*first, *frames]
    if not stamps:
        raise InputError(f"{source} cannot be read as video: no frame of it can be decoded.")
    if None in stamps or len(set(stamps)) < len(stamps):
        positions = [Position(n, n * period, None, 0, None, False) for n in range(len(stamps))]
    else:
        seconds = ((np.sort(stamps) - min(stamps)) * tick).tolist()
        starts = _starts(source, stamps, seeks)
        positions = [
            Position(n, second, stamps[n], *starts[n], rising) for n, second in enumerate(seconds)
        ]
    if not whole:
        tail = positions[positions[-1].keyframe :]
        positions[-len(tail) :] = [position for position, _ in _find_frames(source, tail)]
        logger.warning("%s is cut short or damaged. %d frames are used.", source, len(positions))
    return tuple(positions)


def _demux(source: str) -> tuple[list[Any], dict[Any, int], bool]:
    """Return the frames' timestamps, where to seek for each keyframe's, and if the file is whole.

    The timestamps are sorted. There are none unless each frame has its own.
    """
    stamps: list[Any] = []
    seeks: dict[Any, int] = {}
    end, whole = 0.0, True
    with _open(source) as stream:
        for packet in _packets(stream, every_stream=True):
            whole = whole and not packet.is_corrupt
            stamp = packet.dts if packet.pts is None else packet.pts
            end = max(end, ((stamp or 0) + (packet.duration or 0)) * float(packet.time_base or 0))
            if packet.stream_index == stream.index:
                if packet.is_keyframe and stamp is not None:
                    seeks[packet.pts] = stamp if packet.dts is None else packet.dts
                if seeks and not packet.is_discard:
                    stamps.append(packet.pts)
        clip = cast(InputContainer, stream.container)
        if clip.format.name == "mpegts":
            whole = whole and any((clip.size or 0) % size == 0 for size in _TRANSPORT_PACKET_BYTES)
        whole = whole and (not end or (clip.duration or 0) / av.time_base < end + _SLACK_SECONDS)
    if None in stamps or len(set(stamps)) < len(stamps):
        return [], seeks, whole
    first_keyframe = next(iter(seeks), 0)
    return sorted(stamp for stamp in stamps if stamp >= first_keyframe), seeks, whole


def _starts(source: str, stamps: list[int], seeks: dict[int, int]) -> list[tuple[int, int | None]]:
    """Return for each frame the number of the keyframe to start from, and where to seek for it."""
    keyframes = [n for n, stamp in enumerate(stamps) if n and stamp in seeks]
    if keyframes and not _can_seek(source, seeks[stamps[keyframes[0]]], stamps[keyframes[0]]):
        keyframes = []
    starts = [(0, None), *((n, seeks[stamps[n]]) for n in keyframes)]
    return [starts[bisect_right(keyframes, n)] for n in range(len(stamps))]


def _can_seek(source: str, seek: int, stamp: int) -> bool:
    """Whether a seek gives a keyframe. Low-latency streams rebuild the picture only gradually."""
    with _open(source) as stream, suppress(av.FFmpegError):
        stamps = (frame.pts or 0 for frame in _frames(stream, seek))
        return next((later for later in stamps if later >= stamp), None) == stamp
    return False


def _display_matrix(frame: av.VideoFrame) -> np.ndarray:
    """Return M such that the stored pixel (x, y) is shown at (x, y) @ M."""
    data = frame.side_data.get("DISPLAYMATRIX")
    return np.eye(2) if data is None else np.frombuffer(bytes(data), np.int32).reshape(3, 3)[:2, :2]


def _upright(rgb: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    if abs(matrix[0, 1]) > abs(matrix[0, 0]):
        rgb, matrix = cv2.transpose(rgb), matrix[::-1]
    if matrix[0, 0] < 0:
        rgb = cv2.flip(rgb, 1)
    if matrix[1, 1] < 0:
        rgb = cv2.flip(rgb, 0)
    return np.ascontiguousarray(rgb)
