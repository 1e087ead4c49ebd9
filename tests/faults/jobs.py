"""The long stages, each as a real command, and what an undisturbed run of it gives."""

import shutil
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import xarray as xr

from dkt.classify.encoders.extract import extract_features
from dkt.detect.train import train_detectors
from tests.faults import inputs
from tests.faults.harness import DKT, Run
from tests.faults.sites import Slurm

ZARR = {"engine": "zarr", "consolidated": False}
SETTLED = "--epochs 4 --regularization 1e-4 --step 0.1 --balance 2 --joined --exact"

# The command's arguments, and what the paths of the stage's parts match. SVMs train as a wavefront
# in "training", and in groups of columns in "apart".
STAGES = {
    "features": ("classify features {0}/photos --codebook {0}/codebook", "chunks/"),
    "training": (f"classify train {{0}}/rows.npz --no-transfer {SETTLED}", "/model/checkpoints/"),
    "apart": (
        f"classify train {{0}}/many.npz --no-transfer --bits 4 {SETTLED.replace('exact', 'fast')}",
        "/model/checkpoints/",
    ),
    "parsing": ("detect predict {0}/detector {0}/clip.mp4 {0}/pool", "predictions/"),
    "mining": ("detect train --class ring --labelled {0}/labelled/boxes.csv", "out.work/"),
    "neural": (
        "detect train --class ring --labelled {0}/labelled/boxes.csv --kind neural --epochs 2 "
        "--backbone {0}/backbone",
        r"/neural-\w+/\w+\.part",
    ),
}


def write_inputs(folder):
    inputs.write_photos(folder / "photos", 180, seed=0)
    inputs.write_photos(folder / "few", 12, seed=1)
    inputs.write_features(folder / "rows.npz", 10_000, seed=2)
    inputs.write_features(folder / "many.npz", 3000, seed=6, classes=[f"c{n}" for n in range(32)])
    inputs.write_scenes(folder / "labelled", 60, seed=3)
    inputs.write_scenes(folder / "pool", 24, seed=4)
    inputs.write_clip(folder / "clip.mp4", 80, seed=5)
    extract_features(folder / "few", folder / "codebook", kind="bow")
    train_detectors("ring", folder / "detector", labelled=folder / "labelled" / "boxes.csv")


def write_backbone(folder):
    import timm

    if not folder.exists():
        timm.models._hub.save_for_hf(timm.create_model("test_efficientnet"), folder)


@dataclass(frozen=True)
class Job:
    """A stage's command on `inputs`, here or in the jobs of `slurm`. It writes ``out``."""

    name: str
    inputs: Path
    slurm: Slurm | None = None

    def start(self, root, *, workers=2, hold=False, poison=None):
        arguments, stage = STAGES[self.name]
        command = [*DKT, *(word.format(self.inputs) for word in arguments.split()), "--out", "out"]
        watch = {"inputs": self.inputs, "stage": hold and stage, "poison": poison}
        # The first part of an SVM's training only records its layout.
        watch |= {"torch": self.name == "neural", "after": 1 + (self.name in ("training", "apart"))}
        if self.slurm:
            return self.slurm.start(command, root, **watch)
        return Run([*command, "--workers", workers], root, **watch)

    def complete(self, root, *, status=0, **options):
        with self.start(root, **options) as run:
            return run.finish(status)

    @property
    def undisturbed(self):
        return _undisturbed(self.name, self.inputs)

    def check(self, *runs, again=()):
        """Assert that `runs` gave the undisturbed result, and redid only the parts in `again`."""
        assert_same(runs[-1].root / "out", self.undisturbed.root / "out")
        commits = Counter(part for run in runs for part in run.commits)
        if self.name == "apart":  # its groups follow the workers, and each run lists their rows
            commits -= Counter(again)
            assert sorted(commits.values())[-2] == 1 and max(commits.values()) <= len(runs)
        else:
            assert commits == Counter([*self.undisturbed.commits, *again])


@cache
def _undisturbed(name, inputs):
    """A run here on one worker, where the disturbed ones have two. A network depends on that."""
    root = inputs.parent / name
    shutil.rmtree(root, ignore_errors=True)
    root.mkdir()
    return Job(name, inputs).complete(root, workers=2 if name == "neural" else 1)


def assert_same(store, expected):
    ours, theirs = (xr.open_groups(path, **ZARR) for path in (store, expected))
    assert ours.keys() == theirs.keys()
    for name, group in ours.items():
        xr.testing.assert_identical(group, theirs[name])


def open_store(path):
    return xr.open_dataset(path, **ZARR).load()
