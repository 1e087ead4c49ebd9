"""The four long stages, each as a real command, and what an undisturbed run of it gives."""

import shutil
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import xarray as xr

from dkt.classify.encoders.extract import extract_features
from dkt.detect.train import train_detectors
from tests.faults import inputs
from tests.faults.harness import DKT, Run

ZARR = {"engine": "zarr", "consolidated": False}
LOCAL = ("--workers", "2")
SETTLED = "--epochs 4 --regularization 1e-4 --step 0.1 --balance 2 --joined --exact"

# The command's arguments, and what the paths of the stage's parts match.
STAGES = {
    "features": ("classify features {0}/photos --codebook {0}/codebook", "chunks/"),
    "training": (f"classify train {{0}}/rows.npz --no-transfer {SETTLED}", "/model/checkpoints/"),
    "parsing": ("detect predict {0}/detector {0}/clip.mp4 {0}/pool", "predictions/"),
    "mining": ("detect train --class ring --labelled {0}/labelled/boxes.csv", "out.work/"),
}


def write_inputs(folder):

    inputs.write_photos(folder / "photos", 180, seed=0)
    inputs.write_photos(folder / "few", 12, seed=1)
    inputs.write_features(folder / "rows.npz", 10_000, seed=2)
    inputs.write_scenes(folder / "labelled", 60, seed=3)
    inputs.write_scenes(folder / "pool", 24, seed=4)
    inputs.write_clip(folder / "clip.mp4", 80, seed=5)
    extract_features(folder / "few", folder / "codebook", kind="bow")
    train_detectors("ring", folder / "detector", labelled=folder / "labelled" / "boxes.csv")


@dataclass
class Job:
    """A stage's command on the inputs in the folder `inputs`. It writes ``out``."""

    name: str
    inputs: Path

    def start(self, root, *where, hold=False, poison=None):
        arguments, stage = STAGES[self.name]
        words = [word.format(self.inputs) for word in arguments.split()]
        command = [*DKT, *words, "--out", "out", *(where or LOCAL)]
        return Run(command, root, inputs=self.inputs, stage=hold and stage, poison=poison)

    def complete(self, root, *where, status=0, **options):
        with self.start(root, *where, **options) as run:
            return run.finish(status)

    @cached_property
    def undisturbed(self):
        """A run on one worker, where the disturbed ones have two."""
        root = self.inputs.parent / self.name
        shutil.rmtree(root, ignore_errors=True)
        root.mkdir()
        return self.complete(root, "--workers", "1")

    def check(self, *runs, again=()):
        """Assert that `runs` gave the undisturbed result, and redid only the parts in `again`."""
        assert_same(runs[-1].root / "out", self.undisturbed.root / "out")
        commits = Counter(part for run in runs for part in run.commits)
        assert commits == Counter([*self.undisturbed.commits, *again])


def assert_same(store, expected):
    ours, theirs = (xr.open_groups(path, **ZARR) for path in (store, expected))
    assert ours.keys() == theirs.keys()
    for name, group in ours.items():
        xr.testing.assert_identical(group, theirs[name])


def open_store(path):
    return xr.open_dataset(path, **ZARR).load()
