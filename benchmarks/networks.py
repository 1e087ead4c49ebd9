"""JPEG files to DINOv2 features, beside transformers' own pipeline.

speed     on one thread, in processor time
avx2      the same, with all that is newer than AVX2 hidden from both; needs Linux and a C compiler
accuracy  at 5 labels a class, on the objects of VOC2007 or, with --tiny, on Tiny ImageNet
workers   two against one, by the clock; needs an idle machine
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
from PIL import Image
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

import dkt
from benchmarks.timing import data_folder, print_ratios, race
from dkt.classify.encoders.base import find_encoder, load_encoder
from dkt.classify.encoders.network import noise_share
from dkt.io.images import read_image
from dkt.runtime.workers import local_cluster

VOC, TINY = data_folder() / "voc2007", data_folder() / "tiny-imagenet"
MODEL, PRECISIONS = "facebook/dinov2-small", ("int8", "float32")
SIDES = "xmin", "ymin", "xmax", "ymax"
TIMED, BATCH, SHOTS, DRAWS = 16, 8, 5, 200


def photos(count):
    return sorted((VOC / "pool").iterdir())[:count]


def ours(encoder, files):
    return np.vstack([encoder.encode([read_image(f, at_least=encoder.side)]) for f in files])


def pipeline():
    """Return transformers' way from files to rows, which are pooled as dkt's are."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    print(f"torch uses {torch.backends.cpu.get_cpu_capability()}.")
    run = transformers.pipeline("image-feature-extraction", MODEL, device="cpu")

    def rows(files, batch=BATCH):
        states = run([*map(str, files)], batch_size=batch, return_tensors=True)
        parts = np.array([[each[0, 0].numpy(), each[0].mean(0).numpy()] for each in states])
        parts /= np.linalg.norm(parts, axis=2, keepdims=True) * 2**0.5
        return parts.reshape(len(files), -1)

    return rows


def speed(options):
    files, theirs = photos(TIMED), pipeline()
    jobs = {f"dkt, {p}": partial(ours, find_encoder(f"dinov2@{p}"), files) for p in PRECISIONS}
    quick, exact = (job() for job in jobs.values())
    jobs["transformers, as it comes"] = partial(theirs, files, 1)
    jobs[f"transformers, in batches of {BATCH}"] = partial(theirs, files)
    seconds = {name: np.divide(each, TIMED) for name, each in race(jobs, repeats=3).items()}
    print_ratios("A JPEG of VOC2007 to DINOv2 features", seconds, base="dkt, int8")
    cosines = (quick * exact).sum(axis=1)
    print(f"Cosine of int8 to float32: mean {cosines.mean():.4f}, least {cosines.min():.4f}")


def avx2(options):
    library = options.work / "avx2_only.so"
    source = Path(__file__).with_name("avx2_only.c")
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
    command = [sys.executable, "-m", "benchmarks.networks", "speed"]
    subprocess.run(command, env=os.environ | {"LD_PRELOAD": str(library)}, check=True)


def objects(folder, most=40):
    """Cut out the largest object of each photo, with a margin, if it has 100 pixels a side."""
    found, counts = [], Counter()
    for notes in sorted([*VOC.glob("*/Annotations/*.xml"), *VOC.glob("pool-truth/*.xml")]):
        boxes = [
            (np.array([float(each.findtext(f"bndbox/{side}")) for side in SIDES]), each)
            for each in ElementTree.parse(notes).findall("object")
        ]
        box, largest = max(boxes, key=lambda pair: np.prod(pair[0][2:] - pair[0][:2]))
        name, extent = largest.findtext("name"), box[2:] - box[:2]
        if extent.min() >= 100 and counts[name] < most:
            counts[name] += 1
            photo = Image.open(next(VOC.glob(f"**/{notes.stem}.jpg")))
            corners = np.clip(box + np.r_[-extent, extent] / 8, 0, photo.size * 2)
            found.append((folder / f"{notes.stem}.jpg", name))
            photo.crop(corners.round().tolist()).save(found[-1][0], quality=90)
    return [(file, name) for file, name in found if counts[name] >= 2 * SHOTS]


def few_label_accuracy(rows, labels, seed):
    """The mean over classes, in percent, on all the rows that were not drawn."""
    ranks = pd.Series(np.random.default_rng(seed).random(len(labels))).groupby(labels).rank()
    drawn = ranks.to_numpy() <= SHOTS
    model = LogisticRegression(C=10).fit(rows[drawn], labels[drawn])
    right = pd.Series(model.predict(rows[~drawn]) == labels[~drawn])
    return 100 * right.groupby(labels[~drawn]).mean().mean()


def accuracy(options):
    if options.tiny:
        classes = (TINY / "unseen.txt").read_text().split()
        listed = [(f, c) for c in classes for f in sorted((TINY / "test" / c).iterdir())[:15]]
    else:
        listed = objects(options.work)
    files, labels = map(np.array, zip(*listed, strict=True))
    rows = {f"dkt, {p}": ours(find_encoder(f"dinov2@{p}"), files) for p in PRECISIONS}
    quick, exact = rows.values()
    samples = (np.random.default_rng(seed).permutation(len(files))[:16] for seed in range(DRAWS))
    shares = [noise_share(exact[sample], quick[sample]) for sample in samples]
    print(f"{len(files)} photos of {len(set(labels))} classes, and {DRAWS} draws.")
    print(f"Noise on 16 photos: median {np.median(shares):.2%}, most {max(shares):.2%}")
    rows["dkt, int8, cropped alike"] = ours(find_encoder(f"hf:{MODEL}@int8"), files)
    rows["transformers"] = pipeline()(files)
    scores = pd.DataFrame(
        {name: few_label_accuracy(each, labels, seed) for name, each in rows.items()}
        for seed in range(DRAWS)
    )
    for name, each in scores.items():
        gain = each - scores["dkt, float32"]
        print(f"  {name:30}{each.mean():6.2f}, {gain.mean():+.2f} ± {gain.sem():.2f} on float32")


def workers(options):
    seconds, rows, table = {}, {}, pd.DataFrame({"path": photos(516), "label": "photo"})
    for count in 1, 2:
        out = options.work / "out"
        with local_cluster(count) as client:
            few = dkt.extract_features(table[:4], out / "few", encoder="dinov2@int8")
            client.run(load_encoder, few.path)  # so that each has done its imports
            start = time.perf_counter()
            store = dkt.extract_features(table[4:], out / "all", codebook=few.path)
            seconds[count] = time.perf_counter() - start
        rows[count] = store.read_rows(np.arange(512))
        shutil.rmtree(out)  # or it would lend its rows
        print(f"{count} worker(s): {seconds[count]:.1f} s from 512 photos to a store")
    print(f"Two are {seconds[1] / seconds[2]:.2f} times as fast as one.")
    print(f"Same features: {np.array_equal(rows[1], rows[2])}")


def main():
    modes = {mode.__name__: mode for mode in (speed, avx2, accuracy, workers)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("mode", nargs="?", choices=modes, default="speed")
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as work, threadpool_limits(1):
        options.work = Path(work)
        modes[options.mode](options)


if __name__ == "__main__":
    main()
