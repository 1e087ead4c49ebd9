"""Cut the demo's clip from vtest.avi of Debian's opencv-doc.

Usage: python scripts/pedestrian_sample.py /usr/share/doc/opencv-doc/examples/data/vtest.avi \
    dkt/demo/pedestrians.mp4
"""

import sys

import av

from dkt.io.pictures import decode, list_pictures

FRAMES = slice(500, 795, 5)
ROWS = slice(96, 576)  # where people walk


def main(source: str, target: str) -> None:
    with av.open(target, "w") as clip:
        stream = clip.add_stream("libx264", rate=2, options={"crf": "20", "g": "8"})
        stream.width, stream.height = 768, ROWS.stop - ROWS.start
        for _, rgb, _ in decode(list_pictures(source, FRAMES)):
            clip.mux(stream.encode(av.VideoFrame.from_ndarray(rgb[ROWS].copy(), "rgb24")))
        clip.mux(stream.encode(None))


if __name__ == "__main__":
    main(*sys.argv[1:])
