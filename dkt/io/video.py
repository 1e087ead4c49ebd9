"""Exact decoding of video: any frames of a clip, upright, each with its number and time.

Containers' own frame counts and frame seeking are unreliable. So a clip is demuxed once, without
decoding, and a frame's number is the rank of its timestamp. A reader then seeks to the keyframe
before a frame and recognises the frame by that timestamp.
"""

import logging
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

import av
import cv2
import fsspec
import numpy as np
from av.video.reformatter import VideoReformatter

from dkt.errors import InputError

logger = logging.getLogger(__name__)

VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".wmv", ".asf", ".flv", ".ogv"),
    *(".ts", ".mts", ".m2ts", ".mpg", ".mpeg", ".vob", ".mxf", ".dav"),
    *(".264", ".h264", ".h265", ".hevc", ".mjpeg", ".y4m"),
)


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


def index_clip(source: str) -> tuple[Position, ...]:
    """Return the position of every frame of a clip."""
    return _index(source, _version(source))


def frame_size(source: str) -> tuple[int, int]:
    """Return the width and height of a clip's upright frames."""
    return _size(source, _version(source))


def read_frames(source: str, wanted: Iterable[Position]) -> Iterator[tuple[Position, np.ndarray]]:
    """Yield frames, wanted in rising order, as upright RGB. Damaged frames are left out."""
    reformatter = VideoReformatter()
    matrix = None
    for position, frame in _find_frames(source, wanted):
        matrix = _display_matrix(frame) if matrix is None else matrix
        rgb = reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray()
        yield position, _upright(rgb, matrix)


def _version(source: str) -> str:
    """Return a text that changes when the file does, to key what is remembered of it."""
    filesystem, location = fsspec.url_to_fs(source)
    if not filesystem.isfile(location):
        raise InputError(f"{source} does not exist. Check the path.")
    return filesystem.ukey(location)


@lru_cache(maxsize=256)
def _size(source: str, _version: str) -> tuple[int, int]:
    for _, rgb in read_frames(source, index_clip(source)):
        return rgb.shape[1], rgb.shape[0]
    raise InputError(f"{source} has no frame that can be decoded.")


@contextmanager
def _open(source: str) -> Iterator[av.VideoStream]:
    filesystem, location = fsspec.url_to_fs(source)
    try:
        with filesystem.open(location) as file, av.open(file, metadata_errors="ignore") as clip:
            stream = clip.streams.best("video")
            if not isinstance(stream, av.VideoStream):
                raise InputError(f"{source} holds no video. Name a clip or an image.")
            stream.codec_context.thread_count = 1
            yield stream
    except (av.FFmpegError, OSError) as error:
        raise InputError(
            f"{source} cannot be read as video: {error.strerror}. If it plays, convert it to MP4."
        ) from None


def _packets(stream: av.VideoStream) -> Iterator[av.Packet]:
    """Yield packets up to the end of the file, or to where it stops making sense."""
    try:
        yield from (packet for packet in stream.container.demux(stream) if packet.size)
    except av.InvalidDataError:
        return


def _frames(stream: av.VideoStream) -> Iterator[av.VideoFrame]:
    for packet in _packets(stream):
        try:
            yield from stream.decode(packet)
        except av.InvalidDataError:
            continue
    yield from stream.decode(None)


def _find_frames(
    source: str, wanted: Iterable[Position]
) -> Iterator[tuple[Position, av.VideoFrame]]:
    with _open(source) as stream:
        frames, frame, last = _frames(stream), None, -1
        for position in wanted:
            if position.timestamp is None:
                for _ in range(position.number - last):
                    frame = next(frames, None)
            else:
                if position.seek is not None and position.keyframe > last + 1:
                    stream.container.seek(position.seek, stream=stream)
                    frames, frame = _frames(stream), None
                if frame is None or frame.pts < position.timestamp:
                    frame = next((f for f in frames if f.pts >= position.timestamp), None)
            last = position.number
            if frame is not None and position.timestamp in (None, frame.pts):
                yield position, frame


@lru_cache(maxsize=8)
def _index(source: str, _version: str) -> tuple[Position, ...]:
    with _open(source) as stream:
        stamps, keys = [], {}
        for packet in _packets(stream):
            if packet.is_keyframe:
                keys[packet.pts] = packet.pts if packet.dts is None else packet.dts
            if keys and not packet.is_discard:
                stamps.append(packet.pts)
        tick = float(stream.time_base or 0)
    if not stamps or None in stamps or len(set(stamps)) < len(stamps):
        return _count_frames(source)
    starts = sorted(keys)
    stamps = sorted(stamp for stamp in stamps if stamp >= starts[0])
    positions = []
    for number, stamp in enumerate(stamps):
        group = bisect_right(starts, stamp) - 1
        keyframe = bisect_right(stamps, starts[group] - 1)
        seek = keys[starts[group]] if group else None
        positions.append(Position(number, (stamp - stamps[0]) * tick, stamp, keyframe, seek))
    return tuple(positions)


def _count_frames(source: str) -> tuple[Position, ...]:
    with _open(source) as stream:
        rate = float(stream.guessed_rate or 25)
        count = sum(1 for _ in _frames(stream))
    if not count:
        raise InputError(f"{source} has no frame that can be decoded.")
    return tuple(Position(number, number / rate, None, 0, None) for number in range(count))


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
