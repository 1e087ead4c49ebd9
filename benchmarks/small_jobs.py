"""A small job from end to end: train on 51 photos with DINOv2, and answer for 136 others.

dkt's two commands race one script on transformers and scikit-learn, each as a new process with all
cores. The first turn is not counted: it fetches and converts the network.
Each turn has new files, so nothing that was computed from a photo serves again.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
from PIL import Image

from benchmarks.timing import data_folder

CLASSES, PHOTOS = 17, {"train": 3, "test": 8}

SCRIPT = """
import csv, pathlib, torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from transformers import AutoImageProcessor, AutoModel

processor = AutoImageProcessor.from_pretrained("facebook/dinov2-small")
model = AutoModel.from_pretrained("facebook/dinov2-small").eval()

@torch.inference_mode()
def features(paths):
    rows = []
    for start in range(0, len(paths), 16):
        images = [Image.open(path).convert("RGB") for path in paths[start : start + 16]]
        rows.append(model(**processor(images, return_tensors="pt")).pooler_output)
    return torch.cat(rows).numpy()

train, test = (sorted(pathlib.Path(part).glob("*/*.jpg")) for part in ("train", "test"))
head = LogisticRegression(max_iter=1000).fit(features(train), [p.parent.name for p in train])
with open("out/answers.csv", "w") as file:
    csv.writer(file).writerows([("image", "class"), *zip(test, head.predict(features(test)))])
"""
DKT = [sys.executable, "-m", "dkt", "classify"]
JOBS = {
    "dkt": [
        [*DKT, "train", "train", "--encoder", "dinov2", "--out", "out/model"],
        [*DKT, "predict", "out/model", "test", "--out", "out/answers.csv"],
    ],
    "script": [[sys.executable, "-c", SCRIPT]],
}


def write_photos(folder):
    """Enlarge pictures of Tiny ImageNet to 500 pixels, so that they cost a photo's decoding."""
    for part, count in PHOTOS.items():
        for own in sorted((data_folder() / "tiny-imagenet" / part).iterdir())[:CLASSES]:
            (place := folder / part / own.name).mkdir(parents=True)
            for file in sorted(own.iterdir())[:count]:
                Image.open(file).resize((500, 500)).save(place / f"{file.stem}.jpg", quality=90)


def turn(commands, folder):
    """Return the seconds on the clock and of processor time, and the share of right answers."""

    def clocks():
        return time.monotonic(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    write_photos(folder)
    (folder / "out").mkdir()
    usual = {k: v for k, v in os.environ.items() if not k.endswith(("NUM_THREADS", "BYTECODE"))}
    before = clocks()
    for command in commands:
        done = subprocess.run(command, cwd=folder, env=usual, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    seconds = [now - then for now, then in zip(clocks(), before, strict=True)]
    answers = pd.read_csv(folder / "out" / "answers.csv")
    assert len(answers) == CLASSES * PHOTOS["test"]
    return *seconds, (answers["image"].str.split("/").str[-2] == answers["class"]).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=3)
    turns = {name: [] for name in JOBS}
    for _ in range(parser.parse_args().turns + 1):
        for name, commands in JOBS.items():
            with tempfile.TemporaryDirectory() as folder:
                turns[name].append(turn(commands, Path(folder)))
    for name, (first, *later) in turns.items():
        clock, processor, right = map(statistics.median, zip(*later, strict=True))
        print(
            f"{name:7} {clock:5.1f} s, {processor:5.1f} CPU s, {right:.1%} right "
            f"(first turn {first[0]:.1f} s, {first[1]:.1f} CPU s)"
        )


if __name__ == "__main__":
    main()
