"""A mentor's budget and tracks: `DETECTIONS THRESHOLD` on PETS, or else time against pool size."""

import resource
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np

import dkt
from benchmarks.timing import data_folder
from dkt.core.boxes import CORNERS, areas, intersections
from dkt.core.metrics import match, precision_recall
from dkt.detect import budget
from dkt.detect.tracks import follow
from dkt.io.pictures import Picture
from dkt.learning.signatures import SIDE, SIGNATURE


def judge(name, found, threshold, truth):
    """Print how right the sure boxes are, and how many people lie mostly outside all boxes."""
    truth = truth.on(found.pictures)
    taught = found.where(found.boxes["ignore"] | (found.boxes["score"] >= threshold))
    curve = precision_recall(match(taught.boxes.query("not ignore"), truth.boxes))
    bare = 0
    for (_, ours), (_, theirs) in zip(taught.by_picture(), truth.by_picture(), strict=True):
        people = theirs[CORNERS][~theirs["ignore"]].to_numpy()
        bare += sum(intersections(people, ours[CORNERS].to_numpy()).sum(1) < areas(people) / 2)
    hits, people = curve.hits[-1], curve.positives
    print(
        f"{name:20} {len(found.pictures):4} frames, precision {hits / len(curve.hits):.1%}, "
        f"recall {hits / people:.1%}, left as background {bare / people:.1%}"
    )


def accuracy(store, threshold, folder):
    found = dkt.read_boxes(store).of_class("person")
    truth = dkt.read_boxes(data_folder() / "pets2009/gt.txt").of_class("person")
    pool = found.pictures
    tenth = found.on(budget.most_useful(pool, len(pool) // 10, folder))
    for name, boxes in ("all", found), ("a tenth", tenth):
        judge(name, boxes, threshold, truth)
        start = time.process_time()
        followed = follow(boxes, threshold, pool, folder)
        cost = 1000 * (time.process_time() - start) / len(pool)
        judge(f"  followed, {cost:.0f} ms", followed, threshold, truth)


def scaling(count, folder):
    """Choose a hundredth of made-up clips of 1,000 frames, in which 2% show a faint animal."""
    rng, signatures = np.random.default_rng(0), np.zeros(count, SIGNATURE)
    signatures["digest"], shows = np.arange(1, count + 1), np.zeros(count, bool)
    for start in range(0, count, 1000):
        grey = rng.integers(60, 180, (SIDE, SIDE)) + rng.integers(-1, 2, (1000, SIDE, SIDE))
        times = rng.integers(980) + np.arange(20)
        grey[times, rng.integers(SIDE), np.arange(20)] += 20
        signatures["grey"][start : start + 1000], shows[start + times] = grey, True
    pool = [Picture(f"/{n // 1000}.mp4", n, f"{n // 1000}.mp4") for n in range(count)]
    start = time.process_time()
    with patch.object(budget, "signatures_of", return_value=signatures):
        chosen = budget.most_useful(pool, count // 100, folder)
    seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    share = shows[[picture.frame for picture in chosen]].mean()
    print(f"{count:9,} frames {seconds:6.1f} s, peak {peak / 1e6:.1f} GB, {share:.0%} show it")


if __name__ == "__main__":
    with TemporaryDirectory() as work:
        if sys.argv[1:]:
            accuracy(sys.argv[1], float(sys.argv[2]), Path(work))
        else:
            for size in 10**4, 10**5, 10**6:
                scaling(size, Path(work))
