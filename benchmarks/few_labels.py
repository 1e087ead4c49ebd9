"""Top-1 accuracy from few labels, a pool or names alone, beside logistic regression and the mentor.

The classes are those of Tiny ImageNet's unseen.txt, on which no setting was chosen. The pool is the
first 50 training images of each. FOLDER keeps the features, which take most of the time.
"""

import argparse
import logging
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

import dkt
from benchmarks.timing import data_folder
from dkt.classify.encoders.network import TextMentor
from dkt.classify.knowledge.senses import readable
from dkt.io.labels import list_rows
from dkt.learning.calibration import calibration_error, softmax
from dkt.learning.pool import learn_from_pool
from dkt.learning.rows import Rows
from dkt.learning.suggest import suggest
from dkt.store.features import FeatureStore, begin_store, finish_store, write_chunk
from dkt.store.format import read_group

IMAGES = data_folder() / "tiny-imagenet"
SEEDS = range(3)
MENTOR_IMAGES = 200


def photos(part, classes, count):
    return [(f, c) for c in classes for f in sorted((IMAGES / part / c).iterdir())[:count]]


def patterns(folder):
    """Write 40 pictures that are unlike any photo: coloured blocks and stripes."""
    random, found = np.random.default_rng(0), []
    for number in range(40):
        cells = random.integers(0, 256, (*random.choice([1, 4, 16, 64], 2), 3), np.uint8)
        found.append((folder / f"pattern-{number}.png", "pattern"))
        Image.fromarray(cells).resize((64, 64), Image.NEAREST).save(found[-1][0])
    return found


def features(folder, name, listed, encoder="dinov2"):
    if (place := folder / f"{name}.zarr").exists():
        return FeatureStore.open(place)
    pd.DataFrame(listed, columns=["path", "label"]).to_csv(folder / f"{name}.csv", index=False)
    return dkt.extract_features(folder / f"{name}.csv", place, encoder=f"{encoder}@float32")


def labels_of(store):
    return np.array(store.classes)[store.labels]


def files_of(names):
    return pd.Index([Path(name).name for name in names])


class Trials:
    """Each public method returns one line of figures for one seed."""

    def __init__(self, folder, work):
        self.classes = sorted((IMAGES / "unseen.txt").read_text().split())
        self.folder, self.work = folder, work
        self.train = features(folder, "unseen-train", photos("train", self.classes, 50))
        self.test = features(folder, "unseen-test", photos("test", self.classes, 25))
        self.rows, self.labels = Rows(self.train).take(), labels_of(self.train)

    def shots(self, count, seed):
        places = np.flatnonzero(self._ranks(seed) < count)
        return {"dkt": self._accuracy(places, seed), **self._peers(places)}

    def with_pool(self, shape, count, seed):
        ranks = self._ranks(seed)
        order = np.random.default_rng(seed).permutation(40)[self.train.labels]
        places = np.flatnonzero((ranks < count) & (order < (20 if shape == "half others" else 40)))
        kept = {"4 classes": order < 4, "long tail": 49 - ranks < np.round(50 ** (1 - order / 39))}
        pool = self._subset(np.flatnonzero(kept[shape])) if shape in kept else self.train
        return {"dkt": self._accuracy(places, seed, pool), "no pool": self._accuracy(places, seed)}

    def chosen(self, count, seed):
        table = dkt.suggest_labels(self.train, self._place("labels.csv"), count=count, seed=seed)
        places = np.sort(files_of(self.train.names).get_indexer(files_of(table["path"])))
        drawn = np.random.default_rng(seed).permutation(len(self.rows))[:count]
        return {
            "dkt": self._accuracy(places, seed, self.train),
            "classes found": len(set(self.labels[places])),
            **self._peers(places),
            **{f"at random, {name}": value for name, value in self._peers(drawn).items()},
        }

    def names(self, seed):
        """Take the steps of ``train --mentor``, which needs the photos, on the stored features."""
        mentor = TextMentor.named("siglip")
        texts = mentor.scale * mentor.classes([readable(name) for name in self.classes])
        places = suggest(self.rows, MENTOR_IMAGES, seed=seed).places
        files = files_of(self.train.names)
        asked = [
            pair for pair in photos("train", self.classes, 50) if pair[0].name in files[places]
        ]
        seen = features(
            self.folder, f"mentor-{self.train.fingerprint}-{places.sum()}", asked, "siglip"
        )
        answers = files.get_indexer(files_of(seen.names)), softmax(Rows(seen).take() @ texts.T)
        head = learn_from_pool(self.rows, classes=40, answers=answers, seed=seed)
        shown = features(self.folder, "mentor-test", photos("test", self.classes, 10), "siglip")
        names = np.array(self.classes)
        right = names[head.scores(Rows(self.test).take()).argmax(axis=1)] == labels_of(self.test)
        own = names[(Rows(shown).take() @ texts.T).argmax(axis=1)] == labels_of(shown)
        return {
            "dkt": 100 * right.mean(),
            "dkt on 400": 100 * right[files_of(self.test.names).isin(files_of(shown.names))].mean(),
            "the mentor on 400": 100 * own.mean(),
        }

    def calibration(self, seed):
        places = np.flatnonzero(self._ranks(seed) < 5)
        answers = self._predict(self._train(places, seed), self.test)
        truth = labels_of(self.test)
        found = {"dkt": (answers[["probability"]].to_numpy(), answers["class"].to_numpy() != truth)}
        for name, peer in self._fit_peers(places).items():
            shares = peer.predict_proba(Rows(self.test).take())
            found[name] = shares, np.searchsorted(peer.classes_, truth)
        return {name: 100 * calibration_error(*pair) for name, pair in found.items()}

    def unknown(self, count, seed):
        model = self._train(np.flatnonzero(self._ranks(seed) < count), seed)
        others = sorted({path.name for path in (IMAGES / "test").iterdir()} - set(self.classes))
        sets = {
            "other classes": features(self.folder, "others-test", photos("test", others, 2)),
            "patterns": features(self.folder, "patterns", patterns(self.folder)),
            "listed classes": self.test,
        }
        answers = {name: self._predict(model, store, unknown=0.8) for name, store in sets.items()}
        return {name: 100 * np.mean(each["class"] == "unknown") for name, each in answers.items()}

    def _ranks(self, seed):
        """Number the rows of each class in a random order."""
        draws = pd.Series(np.random.default_rng(seed).random(len(self.labels)))
        return draws.groupby(self.labels).rank().to_numpy() - 1

    def _place(self, name):
        return Path(tempfile.mkdtemp(dir=self.work)) / name

    def _subset(self, places):
        """Store some rows, with only the classes that they have."""
        store, path = self.train, self._place("rows.zarr")
        rows = list_rows(store.names[places], self.labels[places])
        begin_store(path, rows, store.blocks, len(places), read_group(store.path, "encoder"))
        write_chunk(path, 0, self.rows[places])
        return finish_store(path, store.good[places], store.digests[places], store.settings)

    def _train(self, places, seed, pool=None):
        return dkt.train_classifier(
            self._subset(places), self._place("model"), pool=pool, seed=seed
        )

    def _predict(self, model, store, **options):
        answers = dkt.predict_classes(model, store, self._place("answers.csv"), **options)
        return answers.set_index("image").loc[store.names]

    def _accuracy(self, places, seed, pool=None):
        """A class that the labels missed counts as wrong, unless only half were to be labelled."""
        model, truth = self._train(places, seed, pool), labels_of(self.test)
        right = self._predict(model, self.test)["class"].to_numpy() == truth
        return 100 * right[np.isin(truth, model.classes) | (len(model.classes) != 20)].mean()

    def _fit_peers(self, places):
        given = self.rows[places], self.labels[places]
        return {f"C={c}": LogisticRegression(C=c, max_iter=1000).fit(*given) for c in (1, 10, 100)}

    def _peers(self, places):
        test = Rows(self.test).take(), labels_of(self.test)
        return {name: 100 * peer.score(*test) for name, peer in self._fit_peers(places).items()}


def lines(trials):
    for count in 40, 160:
        yield f"chosen: {count} labels", partial(trials.chosen, count)
    for count in 1, 2, 5, 10, 50:
        yield f"shots: {count} a class", partial(trials.shots, count)
    for count in 1, 5:
        for shape in "whole", "4 classes", "long tail", "half others":
            yield f"pool: {shape}, {count} a class", partial(trials.with_pool, shape, count)
    yield "calibration: error at 5 a class", trials.calibration
    for count in 1, 5:
        yield f"unknown: turned away, {count} a class", partial(trials.unknown, count)
    yield f"names: {MENTOR_IMAGES} photos seen", trials.names


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", default=[""], help="how the wanted lines begin")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    logging.disable(logging.WARNING)
    warnings.filterwarnings("ignore", "The number of unique classes")
    print("Percent, as means over 3 seeds. C is that of scikit-learn's logistic regression.")
    with tempfile.TemporaryDirectory() as work, threadpool_limits(1):
        for title, line in lines(Trials(options.folder.absolute(), work)):
            if title.startswith(tuple(options.only)):
                means = pd.DataFrame(map(line, SEEDS)).mean()
                print(
                    f"{title:34}", "; ".join(f"{k} {v:.1f}" for k, v in means.items()), flush=True
                )


if __name__ == "__main__":
    main()
