"""What the pixels of neighbouring grey frames say: where a box went, and what is new."""

from collections.abc import Sequence

import cv2
import numpy as np

_GRID = np.stack(np.meshgrid(*[np.linspace(0, 1, 5)] * 2), axis=-1).reshape(-1, 2)
_FEWEST_POINTS = 4  # of those 25, which must come back to where they began
_RETURN = 1.5  # pixels by which they may miss it
_SIDE = 16  # of the patch that is a box's look
_TAPER = np.outer(*[np.hanning(_SIDE + 2)[1:-1]] * 2).ravel()
_NOISE = 10  # grey levels


def shifts(boxes: np.ndarray, before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Return (boxes, 2): the median flow of each box's middle, or NaN if too little is found."""
    low, sides = boxes[:, None, :2], boxes[:, None, 2:] - boxes[:, None, :2]
    flows = _flow(low + sides * (0.25 + 0.5 * _GRID), before, after, 9)
    medians = np.full((len(boxes), 2), np.nan)
    enough = np.isfinite(flows[..., 0]).sum(axis=1) >= _FEWEST_POINTS
    medians[enough] = np.nanmedian(flows[enough], axis=1)
    return medians


def looks(boxes: np.ndarray, frame: np.ndarray) -> np.ndarray:
    """Return a vector for each box, such that dot products are correlations, most of the middle."""
    patches = np.zeros((len(boxes), _SIDE**2))
    for patch, box in zip(patches, boxes, strict=True):
        size = np.maximum(np.rint(box[2:] - box[:2]), 1).astype(int).tolist()
        cut = cv2.getRectSubPix(frame, size, ((box[:2] + box[2:] - 1) / 2).tolist())
        patch[:] = cv2.resize(cut, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA).ravel()
    patches = (patches - (patches @ _TAPER / _TAPER.sum())[:, None]) * np.sqrt(_TAPER)
    return patches / np.maximum(np.linalg.norm(patches, axis=1, keepdims=True), 1e-6)


def camera_motion(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Return the 3 x 3 matrix that takes most of one frame's points to the next frame's."""
    shares = np.linspace(0.05, 0.95, 8)
    points = np.stack(np.meshgrid(shares, shares), axis=-1).reshape(-1, 2) * before.shape[::-1]
    flows = _flow(points, before, after, 15)
    found, matrix = np.isfinite(flows[:, 0]), None
    if found.sum() >= 3 * _FEWEST_POINTS:
        matrix, _ = cv2.estimateAffine2D(
            points[found], (points + flows)[found], ransacReprojThreshold=1
        )
    return np.eye(3) if matrix is None else np.vstack([matrix, [0, 0, 1]])


def background_of(frame: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return (height, width, 2): the least and most that a pixel may be, to pass as this frame's.

    Nothing passes inside the `boxes`.
    """
    smooth, around = cv2.blur(frame, (3, 3)), np.ones((3, 3), np.uint8)
    low, high = cv2.erode(smooth, around).clip(_NOISE), cv2.dilate(smooth, around)
    limits = np.dstack([low - _NOISE, high.clip(max=255 - _NOISE) + _NOISE])
    _paint(limits, boxes, (255, 0))
    return limits


def unexplained(
    frame: np.ndarray, backgrounds: Sequence[tuple[np.ndarray, np.ndarray]], boxes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return a box and an area for each patch outside `boxes` that fits none of the `backgrounds`.

    Each of those is a `background_of` another frame, with the camera's motion since.
    """
    smooth, mask = cv2.blur(frame, (3, 3)), np.ones(frame.shape, np.uint8)
    for limits, motion in backgrounds:
        moved = cv2.warpAffine(
            limits, motion[:2], frame.shape[::-1], flags=cv2.INTER_NEAREST, borderValue=(255, 0)
        )
        mask &= (smooth < moved[..., 0]) | (smooth > moved[..., 1])
    closed = cv2.morphologyEx(mask, cv2.MORPH_CLOSE, np.ones((5, 5), np.uint8))
    _paint(closed, boxes, (0, 0))
    facts = cv2.connectedComponentsWithStats(closed)[2][1:].astype(float)
    return np.hstack([facts[:, :2], facts[:, :2] + facts[:, 2:4]]), facts[:, 4]


def _flow(points: np.ndarray, before: np.ndarray, after: np.ndarray, window: int) -> np.ndarray:
    """Return each point's Lucas-Kanade shift, or NaN unless the way back ends where it began."""
    start = points.reshape(-1, 2).astype(np.float32)
    size = (window, window)
    there, went, _ = cv2.calcOpticalFlowPyrLK(before, after, start, start.copy(), winSize=size)
    back, came, _ = cv2.calcOpticalFlowPyrLK(after, before, there, there.copy(), winSize=size)
    sound = np.logical_and(went, came).ravel() & (np.hypot(*(back - start).T) <= _RETURN)
    return np.where(sound[:, None], there - start, np.nan).reshape(points.shape)


def _paint(image: np.ndarray, boxes: np.ndarray, value: tuple[int, int]) -> None:
    for x1, y1, x2, y2 in np.rint(boxes).astype(int).tolist():
        cv2.rectangle(image, (x1, y1), (x2, y2), value, cv2.FILLED)
