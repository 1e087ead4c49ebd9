"""Non-maximum suppression."""

import numpy as np

from dkt.jit import kernel

_MOST_COVERED = 0.5


def suppress(boxes: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return the indices, best first, of the boxes that no better one half covers.

    The share covered is that of the box's own area, so a box within a better one goes too.
    """
    order = np.lexsort((*boxes.T, -scores))
    return order[_uncovered(np.ascontiguousarray(boxes[order], np.float64))]


@kernel
def _uncovered(boxes: np.ndarray) -> np.ndarray:
    kept, count = np.empty(len(boxes), np.intp), 0
    for i in range(len(boxes)):
        x1, y1, x2, y2 = boxes[i, 0], boxes[i, 1], boxes[i, 2], boxes[i, 3]
        for better in kept[:count]:
            width = min(x2, boxes[better, 2]) - max(x1, boxes[better, 0])
            height = min(y2, boxes[better, 3]) - max(y1, boxes[better, 1])
            if width > 0 and width * height > _MOST_COVERED * (x2 - x1) * (y2 - y1):
                break
        else:
            kept[count] = i
            count += 1
    return kept[:count]
