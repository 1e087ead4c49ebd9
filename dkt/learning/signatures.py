"""The few bytes that stand for a picture, or for a row of features, when relatives are sought."""

import zlib
from datetime import UTC

import cv2
import google_crc32c
import numpy as np

from dkt.io.images import read_image, shot
from dkt.io.paths import FileRef

SIDE = 32
SIGNATURE = np.dtype(
    [
        ("digest", "<u8"),  # of the pixels; 0 where the picture could not be read
        ("seconds", "<f8"),  # when it was taken, or NaN
        ("camera", "<u8"),
        ("grey", "u1", (SIDE, SIDE)),
        ("colour", "u1", (4, 4, 2)),
    ]
)
SKETCH = np.dtype([("digest", "<u8"), ("values", "<f4", 128)])


def sign(rgb: np.ndarray, file: FileRef | None = None) -> np.ndarray:
    """Return the `SIGNATURE` of a picture. A photo's `file` gives its time and camera."""
    small = cv2.resize(rgb, (SIDE, SIDE), interpolation=cv2.INTER_AREA)
    small = cv2.cvtColor(small, cv2.COLOR_RGB2YCrCb)
    colour = cv2.resize(small, (4, 4), interpolation=cv2.INTER_AREA)[..., 1:]
    seconds, camera = (np.nan, 0) if file is None else _shot(file)
    return np.array((_digest(rgb, small), seconds, camera, small[..., 0], colour), SIGNATURE)


def sign_file(file: FileRef) -> np.ndarray:
    """Return the `SIGNATURE` of a photo, which is decoded no larger than that needs."""
    return sign(read_image(file, at_least=8 * SIDE), file)


def sketch(rows: np.ndarray) -> np.ndarray:
    """Return a `SKETCH` of each row of features, which keeps their distances to within a tenth.

    Wide rows are folded with random signs. A row that is not finite gets the digest 0.
    """
    sketches, finite = np.zeros(len(rows), SKETCH), np.isfinite(rows).all(axis=1)
    values, size = sketches["values"], SKETCH["values"].shape[0]
    signs = np.random.default_rng(0).choice([-1.0, 1.0], rows.shape[1])
    for start in range(0, rows.shape[1], size):
        part = rows[finite, start : start + size].clip(-1e15, 1e15, dtype=float)
        values[finite, : part.shape[1]] += part * signs[start : start + size]
    sketches["digest"][finite] = [_digest(row, row) for row in rows[finite]]
    return sketches


def _digest(whole: np.ndarray, part: np.ndarray) -> int:
    return google_crc32c.value(whole.tobytes()) << 32 | zlib.crc32(part.tobytes()) | 1


def _shot(file: FileRef) -> tuple[float, int]:
    """Return when a photo was taken and a number for its camera, or NaN if EXIF does not say."""
    taken, camera = shot(file)
    if taken is None:
        return np.nan, 0
    return taken.replace(tzinfo=UTC).timestamp(), zlib.crc32(ascii(camera).encode())
