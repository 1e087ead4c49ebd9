"""Made-up footage of a spotted animal, whose place in each frame is known."""

import av
import cv2
import numpy as np

from dkt.io.pictures import list_pictures

WIDTH, HEIGHT, SIZE = 192, 128, 24


def ground(seed=0, width=WIDTH):
    coarse = np.random.default_rng(seed).integers(50, 200, (HEIGHT // 8, width // 8), np.uint8)
    return cv2.resize(coarse, (width, HEIGHT), interpolation=cv2.INTER_CUBIC)


def box_at(x, y=50):
    return [x, y, x + SIZE, y + SIZE]


def with_animals(frame, *boxes):
    frame, side = frame.copy(), np.linspace(-1, 1, SIZE)
    inside = np.hypot(*np.meshgrid(side, side)) <= 1
    spots = np.random.default_rng(1).choice(np.uint8([10, 245]), (6, 6))
    coat = cv2.resize(spots, (SIZE, SIZE))
    for x1, y1, x2, y2 in boxes:
        frame[y1:y2, x1:x2][inside] = coat[inside]
    return frame


def film(path, frames):
    """Write grey frames as a clip, with a sensor's noise, and list them."""
    rng = np.random.default_rng(0)
    with av.open(str(path), "w") as clip:
        stream = clip.add_stream("libx264", rate=25, options={"crf": "12", "preset": "ultrafast"})
        stream.height, stream.width = frames[0].shape
        for frame in frames:
            noisy = (frame + rng.integers(-3, 4, frame.shape)).clip(0, 255).astype(np.uint8)
            clip.mux(stream.encode(av.VideoFrame.from_ndarray(noisy, "gray")))
        clip.mux(stream.encode(None))
    return list_pictures(path)
