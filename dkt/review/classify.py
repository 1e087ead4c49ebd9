"""The review of a pool of photos: which are shown, with what guess, and what is noted of each."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import binomtest

from dkt.classify.encoders.sets import AnySet
from dkt.classify.features import labelled_sets, read_pool
from dkt.classify.model import Classifier, load_classifier
from dkt.classify.options import ClassifyOptions
from dkt.classify.suggest import (
    feature_options,
    files_of,
    labelled_features,
    model_probabilities,
    names_files,
    pool_features,
    table_paths,
)
from dkt.core.errors import InputError, counting_left_out, leave_out
from dkt.io.image_sets import ImageSet
from dkt.io.images import read_image
from dkt.io.labels import list_rows
from dkt.io.paths import is_file, is_url
from dkt.learning.rows import Rows
from dkt.report.verdict import Verdict, Word, free
from dkt.review.guesses import AXES, Guesser, Probabilities
from dkt.review.label_file import State, mark_as_users
from dkt.review.server import ReviewPage, close_page
from dkt.review.session import Reply, Session
from dkt.review.table import BLANK, LabelsTable, Photos, as_classes
from dkt.runtime.plan import Plan, run_step
from dkt.runtime.workers import Resources
from dkt.store.features import CHUNK_ROWS

BATCH = 24
SPOT_CHECK = "spot check; drawn at random"

_CHECKS_A_BATCH = 5
_FEWEST_CHECKS, _LATEST_CHECKS = 10, 100


@counting_left_out()
def review_labels(
    pool: Any,
    out: str | Path,
    *,
    model: Classifier | str | Path | None = None,
    labelled: Any = None,
    label_column: str | None = None,
    kind: str | None = None,
    encoder: str | None = None,
    image_size: int | None = None,
    seed: int = 0,
    port: int = 0,
) -> ReviewPage:
    """Serve a page on which to label the photos of a pool, and return at once with its address.

    Each label goes into the table `out` as it is given, and a table that is there is continued.
    Calling this again for the same table closes the earlier page.

    Parameters
    ----------
    model
        Makes the first guesses. The photos that it was trained on are not offered.
    labelled
        A set whose labels are copied into the table, so that it is the whole training set.
    label_column
        The table's column of labels, where several could be.
    kind, encoder, image_size
        Which features to go by, with no `model`: see `extract_features`.
    port
        By default a free one.
    """
    close_page(Path(out))
    options = ClassifyOptions(kind=kind, encoder=encoder, image_size=image_size, seed=seed)
    step = ReviewPhotos(pool, out, options, model, labelled, label_column)
    return ReviewPage(run_step(step), port)


class ReviewPhotos:
    """The step behind `review_labels`, which makes the features."""

    def __init__(
        self,
        pool: Any,
        out: str | Path,
        options: ClassifyOptions,
        model: Classifier | str | Path | None = None,
        labelled: Any = None,
        label_column: str | None = None,
    ) -> None:
        self.out, self.options, self.pool = Path(out), options, read_pool(pool)
        self.model = load_classifier(model) if model else None
        if self.model and self.model.multi_label:
            raise InputError("A review gives each photo one label. For this model, use suggest.")
        self.classes = as_classes(self.model.predictor().classes) if self.model else []
        self.table = LabelsTable(self.out, self._photos(self.pool), self.classes, label_column)
        self.carried = self._carried(labelled_sets(labelled).get("train"))
        self.features = pool_features(self.pool, self.out, options, self.model)
        keys = (key for key, state in (self.carried | self.table.states).items() if state["label"])
        files = {key: self.table.file_of(key) for key in keys if not self.table.knows(key)}
        self.others = {key: file for key, file in files.items() if is_file(str(file))}
        rows = list_rows(self.others, [""] * len(self.others))
        others = ImageSet(str(out), rows, np.array([*self.others.values()], object))
        self.known = labelled_features(others, self.features) if self.others else None

    def plan(self, available: Resources) -> list[Plan]:
        """Return what the features need."""
        plans = [p for step in (self.features, self.known) if step for p in step.plan(available)]
        width = max(block.stop for block in self.features.blocks.values())
        return [
            *plans,
            Plan("review", len(self.pool.rows), "rows", 1, 16 * CHUNK_ROWS * (width + AXES)),
        ]

    def run(self) -> "PhotoSession":
        """Return the session that a page is served from."""
        mark_as_users(self.out)
        store, model, pool = self.features.run(), self.model, self.table.pool
        keys = dict(zip(pool.names, pool.paths, strict=True))
        good = np.flatnonzero(store.good & [name in keys for name in store.names])
        if not len(good):
            raise InputError(f"No photo of {self.pool.source} can be read.")
        parts, listed = [Rows(store, good, spread=True)], [keys[n] for n in store.names[good]]
        digests = store.digests[good]
        if self.known:
            known = self.known.run()
            parts.append(Rows(known, np.flatnonzero(known.good), spread=True))
            listed += known.names[known.good].tolist()
            digests = np.append(digests, known.digests[known.good])
        stored = partial(model_probabilities, model, model.predictor()) if model else None
        guesser = Guesser(parts, stored, self.options.settings.seed)
        return PhotoSession(self, listed, digests, len(good), guesser)

    def _photos(self, found: AnySet) -> Photos:
        names = found.rows.names
        if (files := files_of(found, names)) is None:
            raise InputError(
                f"{found.source} has no photos to show: it holds only features, or they have "
                "moved. Give their folder."
            )
        paths = table_paths(found, names, self.out)
        spelt = (path.encode(errors="backslashreplace") for path in paths)
        fit = [place for place, path in enumerate(spelt) if b"\\" not in path]
        leave_out(np.delete(names, fit), "its path has a backslash, or is not text")
        columns: list[Any] = [[column[n] for n in fit] for column in (names, paths, files)]
        return Photos(getattr(found, "settings", {}).get("source", found.source), *columns)

    def _carried(self, found: AnySet | None) -> dict[str, State]:
        if found is None:
            return {}
        rows = found.rows.take(np.flatnonzero(found.rows.labels >= 0))
        if self.table.needs_pool or not (names_files(found) and files_of(found, rows.names)):
            raise InputError(
                f"{self.out} cannot give a path to each photo of {found.source} and of the pool. "
                "Unpack any tar files, or choose another --out."
            )
        pairs = zip(table_paths(found, rows.names, self.out), rows.labels, strict=True)
        classes = as_classes(rows.classes)
        return {key: BLANK | {"label": classes[label]} for key, label in pairs}


class PhotoSession(Session):
    """Labelling photos. Their `keys` are the pool's, and then those of labelled photos elsewhere.

    A page gets *cards*: a photo's ``id``, ``name``, ``label`` and ``decision``, and the ``guess``,
    ``probability`` and ``reason`` with which it is offered.
    """

    job = "classify"
    actions = (*Session.actions, "batch", "plan", "doubts", "alike", "of_class", "label")
    file: LabelsTable

    def __init__(
        self,
        step: ReviewPhotos,
        keys: list[str],
        digests: np.ndarray,
        pictures: int,
        guesser: Guesser,
    ) -> None:
        self.step, self.file, self.keys, self.guesser = step, step.table, keys, guesser
        self.pictures, self.digests = pictures, digests
        self.learnt = step.model.matrices.labelled if step.model else digests[:0]
        self.is_new = ~np.isin(digests[:pictures], self.learnt)
        self.numbers = {key: number for number, key in enumerate(keys)}
        # The order is fixed, so that a reload does not get past a hard spot check.
        self.checks = np.random.default_rng([guesser.seed, 1]).permutation(self.pictures)

    def open(self) -> None:
        super().open()
        states, carried = self.file.states, self.step.carried
        if new := {k: s for k, s in carried.items() if not states.get(k, BLANK)["label"]}:
            names = self.file.spellings(state["label"] for state in new.values())
            self.file.change({key: s | {"label": names[s["label"]]} for key, s in new.items()})

    def pixels(self, number: int, side: int) -> np.ndarray:
        return read_image(self.file.file_of(self.keys[number]), at_least=side)

    def batch(self, planned: Sequence[tuple[int, str]] = ()) -> Reply:
        """Refit the head, and return the next photos: first those that `plan` has given."""
        labels, is_free = self._labels(), self._free()
        guess = self._fit(labels)
        kept = {n: why for n, why in planned if is_free[self.checked(n)] and why != SPOT_CHECK}
        cards = self._cards(self._choose(is_free, labels, guess, kept), guess)
        return {"cards": sorted(cards, key=lambda card: (card["guess"], -card["probability"]))}

    def plan(self, shown: Sequence[int]) -> Reply:
        """Choose the photos that follow those `shown`, so that a page can load them meanwhile."""
        labels, is_free = self._labels(), self._free()
        guess, shown = self._fit(labels), list(map(self.checked, shown))
        is_free[shown], labels[shown] = False, len(self.file.counts)  # as good as labelled
        return {"planned": list(self._choose(is_free, labels, guess, {}).items())}

    def doubts(self) -> Reply:
        """Return the labels that a head is against, and that nobody has confirmed."""
        classes, states, cards = list(self.file.counts), self._states(), []
        for number, best, share in self.guesser.doubt(self._labels(), *self._classes()):
            if number < self.pictures and states[number]["decision"] != "confirmed":
                guess = {"guess": classes[best], "probability": share, "reason": "doubted"}
                cards.append(self._card(number) | guess)
        return {"cards": cards[: 2 * BATCH], "total": len(cards)}

    def alike(self, photo: int) -> Reply:
        """Return the unlabelled photos that look most like one."""
        left = np.flatnonzero(self._free())
        near = self.guesser.alike(self.checked(photo), left[left != photo], BATCH)
        reasons = dict.fromkeys([photo, *near.tolist()], "looks like another")
        return {"cards": self._cards(reasons | {photo: "the example"}, self._fit(self._labels()))}

    def of_class(self, name: str, start: int = 0) -> Reply:
        """Return the photos of a class, the latest first, or with no `name` the skipped ones."""
        states, labels, classes = self._states(), self._labels(), list(self.file.counts)
        if name:
            name = self.file.spellings([name])[name]
            numbers = [n for n, s in states.items() if s["label"] and classes[labels[n]] == name]
        else:
            numbers = [n for n, s in states.items() if _is_skipped(s)]
        numbers = [number for number in reversed(numbers) if number < self.pictures]
        page = numbers[start if start < len(numbers) else 0 :][: 2 * BATCH]
        guess = None if name else self._fit(labels)
        return {"cards": self._cards(dict.fromkeys(page, ""), guess), "total": len(numbers)}

    def label(self, cards: list[Reply]) -> Reply:
        """Give each card its ``answer``. With none it is skipped, or else its label is confirmed.

        A photo whose label is not the one on its card has been labelled elsewhere, and is left.
        """
        keys = [self.keys[self.checked(card["id"])] for card in cards]
        olds = [self.file.states.get(key, BLANK) for key in keys]
        seen = [card[field] for card in cards for field in ("label", "guess")]
        names = self.file.spellings([*seen, *(old["label"] for old in olds)])
        names |= self.file.classes_for(filter(None, (card["answer"] for card in cards)))
        states, clashes = {}, 0
        for key, card, old in zip(keys, cards, olds, strict=True):
            was, answer = names[old["label"]], names.get(card["answer"], "")
            if not was or was == names[card["label"]]:
                states[key] = _decided(
                    old | {"label": was}, answer, names[card["guess"]], card["reason"]
                )
            elif was != answer:
                clashes += 1
        change = {"change": self.file.change(states)} if states else {}
        return change | self.shown(keys) | {"clashes": clashes}

    def shown(self, keys: list[str]) -> Reply:
        numbers = (n for key in keys if (n := self.numbers.get(key, self.pictures)) < self.pictures)
        return {"cards": [self._card(n) for n, _ in zip(numbers, range(10 * BATCH), strict=False)]}

    def progress(self) -> Reply:
        states = self.file.states.values()
        total = self.file.counts.total()
        line = f"{total:,} labelled, {self._free().sum():,} to go"
        return {
            "progress": line,
            "skipped": sum(map(_is_skipped, states)),
            "accuracy": self._accuracy(),
        }

    def verdict(self) -> Verdict:
        file, counts, source = self.file, +self.file.counts, self.step.pool.source
        headline = f"Labels in {self.step.out}: {counts.total():,}. Classes: {len(counts):,}."
        facts = {"Guesses": " ".join(self._accuracy())}
        if len(counts) < 2:
            return Verdict(headline, advice="Label photos of two classes or more, and then train.")
        pool, out = source if is_url(source) else Path(source), self.step.out
        given: list[Word] = [pool, "--labels", out] if file.needs_pool else [out]
        given += ["--label-column", file.label_column] if file.label_column else []
        given += ["--pool", pool, *feature_options(self.step.options, self.step.model)]
        command: list[Word] = ["dkt", "classify", "train", *given, "--out", free(Path("model"))]
        notes = []
        if lacking := len(np.setdiff1d(self.learnt, self.digests[self._labels() >= 0])):
            notes.append(
                f"The table lacks {lacking:,} of the photos that trained the model. To copy them "
                "in, review again with --labelled SET."
            )
        return Verdict(headline, facts, notes, "Train a model on them.", command)

    def _accuracy(self) -> tuple[str, str]:
        """Return how often the guesses are right, and how sure that is."""
        checks = [s for s in self.file.states.values() if s["reason"] == SPOT_CHECK and s["label"]]
        checks = [state for state in checks if state["guess"]][-_LATEST_CHECKS:]
        if len(checks) < _FEWEST_CHECKS:
            need = f"It takes {_FEWEST_CHECKS} photos drawn at random; {len(checks)} so far."
            return "Accuracy not yet known.", need
        names = self.file.spellings(
            state[field] for state in checks for field in ("label", "guess")
        )
        right = sum(names[state["label"]] == names[state["guess"]] for state in checks)
        low, high = binomtest(right, len(checks)).proportion_ci(method="wilson")
        return f"{right / len(checks):.0%} of guesses right.", (
            f"Likely {low:.0%} to {high:.0%} (95% interval), by the last {len(checks)} photos "
            "drawn at random, each guessed before it was learnt."
        )

    def _states(self) -> dict[int, State]:
        return {
            self.numbers[k]: state for k, state in self.file.states.items() if k in self.numbers
        }

    def _labels(self) -> np.ndarray:
        """Return each photo's class, as a place among the file's, or -1."""
        given = {number: s["label"] for number, s in self._states().items() if s["label"]}
        labels = np.full(len(self.keys), -1)
        labels[list(given)] = self._places(list(given.values()))
        return labels

    def _places(self, names: Sequence[str]) -> list[int]:
        places = {name: place for place, name in enumerate(self.file.counts)}
        spelt = self.file.spellings(names)
        return [places[spelt[name]] for name in names]

    def _free(self) -> np.ndarray:
        """Return which of the pool's photos are yet to be labelled or skipped."""
        done = (n for n, state in self._states().items() if state["label"] or _is_skipped(state))
        is_free = self.is_new.copy()
        is_free[[number for number in done if number < self.pictures]] = False
        return is_free

    def _classes(self) -> tuple[int, np.ndarray]:
        return len(self.file.counts), np.array(self._places(self.step.classes), int)

    def _fit(self, labels: np.ndarray) -> Probabilities | None:
        return self.guesser.fit(labels, *self._classes())

    def _choose(
        self,
        is_free: np.ndarray,
        labels: np.ndarray,
        guess: Probabilities | None,
        planned: dict[int, str],
    ) -> dict[int, str]:
        """Return a batch of photos, each with the reason why it is there."""
        checks = self.checks[is_free[self.checks]][: _CHECKS_A_BATCH if guess else 0].tolist()
        waiting = (n for n in self._states() if n < self.pictures and is_free[n])
        listed = dict.fromkeys(islice(waiting, BATCH), "listed without a label")
        others = ((n, why) for n, why in (planned or listed).items() if n not in checks)
        reasons = dict.fromkeys(checks, SPOT_CHECK) | dict(islice(others, BATCH - len(checks)))
        if len(reasons) > BATCH - _CHECKS_A_BATCH and planned:  # not worth the wait
            return reasons
        left = np.setdiff1d(np.flatnonzero(is_free), list(reasons), assume_unique=True)
        return reasons | self.guesser.choose(left, labels, guess, BATCH - len(reasons))

    def _card(self, number: int) -> Reply:
        state = self.file.states.get(key := self.keys[number], BLANK)
        name = self.file.pool.names[self.file.places[key]]
        card = {"id": number, "name": name, "guess": "", "probability": 0, "reason": ""}
        return card | {"label": state["label"], "decision": state["decision"]}

    def _cards(self, reasons: Mapping[int, str], guess: Probabilities | None) -> list[Reply]:
        cards = [self._card(number) | {"reason": reason} for number, reason in reasons.items()]
        if guess and cards:
            classes = list(self.file.counts)
            for card, shares in zip(cards, guess(np.array(list(reasons))), strict=True):
                card |= {"guess": classes[shares.argmax()], "probability": float(shares.max())}
        return cards


def _is_skipped(state: State) -> bool:
    return state["decision"] == "skipped" and not state["label"]


def _decided(old: State, answer: str, guess: str, reason: str) -> State:
    """Return a photo's state with an `answer`. The guess that a label was first given to stays."""
    if old["label"] and answer in ("", old["label"]):
        return old | {"decision": "confirmed"}
    decision = "chosen" if not guess else "accepted" if answer == guess else "corrected"
    new = {"label": answer, "decision": decision if answer else "skipped"}
    return (
        old | new
        if old["reason"] == SPOT_CHECK and old["label"]
        else new | {"guess": guess, "reason": str(reason)}
    )
