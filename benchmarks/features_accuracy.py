"""The Fisher block beside VLFeat's recipe, on full-size photos of VOC2007's objects.

Needs Debian's libvlfeat-dev. All get the same SVM, one class against the rest, run to convergence
with VLFeat's C. Folds of the training photos are for choosing; ``--test`` scores the test photos.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from sklearn.metrics import average_precision_score
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.svm import SVC

from benchmarks import features_vlfeat as vlfeat
from benchmarks.features_set import cut_objects
from dkt import extract_features
from dkt.io.images import read_image


def dkt_grams(folder: Path, parts: list[str]) -> tuple[list[Path], dict[str, np.ndarray]]:
    """Return the photos, and the Gram matrices of their default features."""
    paths, rows, first = [], [], None
    for part in parts:
        store = extract_features(folder / part, folder / f"{part}.zarr", codebook=first, bits=16)
        order, first = np.argsort(store.names), first or store.path
        paths += [folder / part / name for name in store.names[order]]
        rows.append(store.to_dask().compute(scheduler="sync")[order])
    blocks = {
        name: np.vstack(rows)[:, columns].astype("f") for name, columns in store.blocks.items()
    }
    grams = {f"dkt {name}": block @ block.T for name, block in blocks.items()}
    return paths, grams | {"dkt fisher+llc": sum(grams.values()) / 2}


def vlfeat_grams(paths: list[Path], is_train: np.ndarray) -> dict[str, np.ndarray]:
    photos = [read_image(str(path)) for path in paths]
    sample = vlfeat.sample_of([photos[row] for row in np.flatnonzero(is_train)])
    recipes = [vlfeat.Recipe(sample, xy=xy) for xy in (False, True)]
    found = map(vlfeat.describe, photos[:: len(photos) // 4])
    cosine = min(each.encode(d) @ each.by_vlfeat(d) for d in found for each in recipes)
    print(f"Least cosine with VLFeat's own Fisher encoder: {cosine:.5f}")
    rows = [[each.encode(d) for each in recipes] for d in map(vlfeat.describe, photos)]
    blocks = zip(("fv", "fv-aug"), map(np.array, zip(*rows, strict=True)), strict=True)
    return {f"VLFeat {name}": block @ block.T for name, block in blocks}


def svm_scores(gram: np.ndarray, truth: np.ndarray, splits: list) -> np.ndarray:
    scores = np.zeros(truth.shape)
    for fit, held in splits:
        own, others = gram[np.ix_(fit, fit)].astype(float), gram[np.ix_(held, fit)]
        for label, positive in enumerate(truth[fit].T):
            svm = SVC(C=10, kernel="precomputed").fit(own, positive)
            scores[held, label] = svm.decision_function(others)
    return scores


def report(grams: dict[str, np.ndarray], truth: np.ndarray, photos: np.ndarray, splits: list):
    """Print each one's figures, and its lead in accuracy over `fv-aug` as photos are resampled."""
    held = np.concatenate([rows for _, rows in splits])
    scores = {name: svm_scores(gram, truth, splits)[held] for name, gram in grams.items()}
    truth, photo = truth[held], np.unique(photos[held], return_inverse=True)[1]
    draws = np.random.default_rng(0).exponential(size=(2000, photo.max() + 1))[:, photo]
    weights = np.vstack([np.ones(len(held)), draws])
    right = {name: truth * (s.argmax(1) == truth.argmax(1))[:, None] for name, s in scores.items()}
    accuracy = {name: 100 * (weights @ r / (weights @ truth)).mean(1) for name, r in right.items()}
    for name, each in accuracy.items():
        low, high = np.percentile(each - accuracy["VLFeat fv-aug"], [2.5, 97.5])
        figures = f"class accuracy {each[0]:.1f} (lead {low:+.1f} to {high:+.1f})"
        print(
            f"  {name:16} {figures}, mAP {100 * average_precision_score(truth, scores[name]):.1f}"
        )


def main() -> None:
    parts = ["train", "test"] if "--test" in sys.argv else ["train"]
    with tempfile.TemporaryDirectory() as folder:
        for part in parts:
            cut_objects(part, Path(folder, part))
        paths, grams = dkt_grams(Path(folder), parts)
        is_train = np.array([path.parents[1].name == "train" for path in paths])
        grams |= vlfeat_grams(paths, is_train)
    classes, labels = np.unique([path.parent.name for path in paths], return_inverse=True)
    truth, train = np.eye(len(classes))[labels], np.flatnonzero(is_train)
    photos = np.array([path.stem.rpartition("-")[0] for path in paths])
    folds = StratifiedGroupKFold(5, shuffle=True, random_state=0)
    print(f"Five folds of {len(train):,} training objects")
    report(grams, truth, photos, list(folds.split(train, labels[train], photos[train])))
    if "test" in parts:
        print(f"{len(paths) - len(train):,} test objects")
        report(grams, truth, photos, [(train, np.flatnonzero(~is_train))])


if __name__ == "__main__":
    main()
