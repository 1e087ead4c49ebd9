"""Tiny clips whose frames all differ, and the plain way to decode them."""

from fractions import Fraction

import av
import numpy as np

OPEN_GOP = "keyint=8:min-keyint=8:scenecut=0:bframes=3:b-adapt=0:open-gop=1"


def write_clip(path, count=40, *, codec="libx264", pixels="yuv420p", params=OPEN_GOP, times=None):
    """Write a 64 x 48 clip of a moving texture. `times` are in 25ths of a second."""
    texture = np.random.default_rng(0).integers(256, size=(12, 16 + count, 3), dtype=np.uint8)
    texture = texture.repeat(4, axis=0).repeat(4, axis=1)
    index_first = {"movflags": "faststart"} if path.suffix == ".mp4" else {}
    with av.open(str(path), "w", options=index_first) as clip:
        options = {"x264-params": params} if codec == "libx264" else {"g": "8"}
        options |= {"bf": "2"} if codec in ("mpeg4", "mpeg2video") else {}
        stream = clip.add_stream(codec, rate=25, options=options)
        stream.width, stream.height, stream.pix_fmt = 64, 48, pixels
        for number in range(count):
            frame = av.VideoFrame.from_ndarray(texture[:, 2 * number :][:, :64].copy(), "rgb24")
            frame.pts, frame.time_base = (times or range(count))[number], Fraction(1, 25)
            clip.mux(stream.encode(frame))
        clip.mux(stream.encode(None))
    return path


def sequential(path):
    """Yield every frame that decodes, as it is stored."""
    with av.open(str(path)) as clip:
        for packet in clip.demux(video=0):
            try:
                yield from (frame.to_ndarray(format="rgb24") for frame in packet.decode())
            except av.InvalidDataError:
                continue
