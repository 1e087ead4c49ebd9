"""`dkt detect suggest`: the pictures most worth a person's boxes, with a model's guesses."""

import logging
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import logit

from dkt.core.errors import InputError, counting_left_out
from dkt.detect.budget import best_first
from dkt.detect.mentors import MentorLike
from dkt.detect.mentors.base import ModelSource
from dkt.detect.mentors.stored import Boxes, covered, read_boxes
from dkt.detect.options import Names, Scan, Texts, check_choice, listed, one_or_more
from dkt.detect.pool import Pool, evenly
from dkt.detect.predict import FOR_REVIEW, Finder, write_for_review
from dkt.detect.relatives import signatures_of
from dkt.detect.steering import FOR_TESTING, TABLE
from dkt.detect.thresholds import is_sure, neutral
from dkt.detect.units import noun_for, stable_batches
from dkt.io.annotations.box_set import BoxSet
from dkt.io.output import check_output, staged, work_folder
from dkt.io.paths import Location
from dkt.io.pictures import EVERY_FRAME, Picture, file_stems
from dkt.io.tables import write_table
from dkt.learning.relatives import find_copies
from dkt.runtime.plan import Plan, run_step
from dkt.runtime.workers import Resources

logger = logging.getLogger(__name__)

_MOST = 20_000  # pictures
_CANDIDATES = 5  # for each picture wanted
_FEWEST_IF_COSTLY, _FEWEST_IF_FAST, _MOST_CANDIDATES = 100, 2000, 2000
_MARGIN = 0.25  # of an SVM's score, which makes as much difference as 1 in the log odds
_DOUBTS_COUNTED = 5  # of a picture, so that clutter does not outweigh all else
_BLIND, _FEWEST_WITH_BLIND = 5, 10  # one picture in so many is for testing, of at least so many
_NO_DOUBT, _UNSURE = 0.2, 0.5


class Suggestions(NamedTuple):
    """Pictures, best first, with a model's boxes down to low scores, and why each was chosen."""

    found: BoxSet
    reasons: list[str]

    @property
    def guesses(self) -> BoxSet:
        """The pictures with the boxes from the model's thresholds up."""
        return self.found.where(is_sure(self.found))


class Ranking:
    """Chooses `count` pictures of a pool, keeping its work in `folder`. See `suggest_boxes`.

    `labelled` are pictures that have their boxes, in the pool or not. `opening` goes to `Finder`.
    """

    def __init__(
        self,
        pool: Pool,
        count: int,
        folder: Path,
        *,
        model: MentorLike | None = None,
        classes: Names = "all",
        labelled: Sequence[Picture] = (),
        seed: int = 0,
        **opening: Any,
    ) -> None:
        if not 1 <= count <= _MOST:
            raise InputError(f"--count is {count:,}. Ask for 1 to {_MOST:,} pictures at a time.")
        if model is None and any(opening.values()):
            raise InputError("--prompt and --rename are for a model. Give --model too.")
        self.pool, self.count, self.folder, self.seed = pool, count, folder, seed
        self.labelled, among = labelled, pool.present()
        self.classes = () if (names := listed(classes)) == ["all"] else tuple(names)
        self.finder = None
        if model is not None:
            self.finder = Finder(model, Scan(), folder, among, classes=classes, **opening)

    def plan(self, available: Resources) -> list[Plan]:
        pictures = self.pool.present()
        tasks = len(stable_batches(pictures))
        plans = [*self.pool.plan(), Plan("relatives", len(pictures), noun_for(pictures), tasks)]
        if self.finder:
            plans += self.finder.prediction(evenly(pictures, self._candidates)).plan()
        return plans

    def run(self) -> Suggestions:
        pool, signatures = self.pool.fetch(), self.folder / "signatures"
        pictures, seen, digests = _with_labelled(pool, self.labelled, signatures)

        def choose(among: Sequence[Picture], count: int, **how: Any) -> list[Picture]:
            chosen = best_first(among, count, signatures, self.seed, seen=seen, **how)
            is_repeat = pd.Index([digests[picture] for picture in chosen]).duplicated()
            return [*compress(chosen, ~is_repeat)]

        if not (chosen := choose(pictures, self._candidates)):
            raise InputError("Every picture of the pool is labelled, a copy of one, or unreadable.")
        found, reasons = BoxSet(chosen, pd.DataFrame(), self.classes), {}
        if self.finder:
            total = min(self.count, len(chosen))
            blind = chosen[: total // _BLIND * (total >= _FEWEST_WITH_BLIND)]
            shown = set(chosen[len(blind) :])
            seen.update(blind)
            found = self.finder.find([picture for picture in pool if picture in shown])
            doubt, why = _doubt(found)
            reasons = dict(zip(found.pictures, why, strict=True))
            weights = dict(zip(found.pictures, doubt, strict=True)) | dict.fromkeys(seen, 0.0)
            among = [picture for picture in pictures if picture in weights]
            chosen = choose(among, total - len(blind), weights=np.array([*map(weights.get, among)]))
            for turn, picture in enumerate(blind, 1):
                chosen.insert(turn * _BLIND - 1, picture)
                reasons[picture] = FOR_TESTING
            found = replace(found, pictures=[*found.pictures, *blind])
            places = {picture: place for place, picture in enumerate(found.pictures)}
            found = found.take(places[picture] for picture in chosen)
        if len(chosen) < self.count:
            logger.warning("The pool has only %d unlabelled pictures that differ.", len(chosen))
        return Suggestions(found, [reasons.get(picture, "for variety") for picture in chosen])

    @property
    def _candidates(self) -> int:
        """How many pictures the model looks at. A file of detections has seen them all."""
        if not self.finder:
            return self.count
        if not isinstance(source := self.finder.sources[0], ModelSource):
            return max(self.count, len(self.pool.present()))
        fewest = _FEWEST_IF_COSTLY if source.is_opaque else _FEWEST_IF_FAST
        return max(self.count, fewest, min(_CANDIDATES * self.count, _MOST_CANDIDATES))


class Suggest:
    """Exports a `Ranking` for review. See `suggest_boxes`."""

    def __init__(
        self,
        pool: Location | Sequence[Location],
        out: Location,
        count: int,
        narrowing: Mapping[str, Any],
        *,
        labelled: Boxes | Sequence[Boxes] = (),
        out_format: str = "voc",
        overwrite: bool = False,
        **ranking: Any,
    ) -> None:
        self.out, self.format, self.overwrite = Path(out), out_format.lower(), overwrite
        check_choice("--out-format", self.format, FOR_REVIEW)
        if self.out.is_file() or self.out.suffix.lower() in (".csv", ".json"):
            raise InputError(f"The suggestions are a folder. Give --out such a name, not {out}.")
        done = [p for each in one_or_more(labelled) for p in read_boxes(each).pictures]
        inputs = [*one_or_more(pool), *one_or_more(labelled), ranking.get("model")]
        check_output(out, overwrite=overwrite, inputs=[*inputs, *{p.source for p in done}])
        work = work_folder(self.out)
        pictures = Pool(pool, work / "downloads", **narrowing)
        self.ranking = Ranking(pictures, count, work, labelled=done, **ranking)

    def plan(self, available: Resources) -> list[Plan]:
        return self.ranking.plan(available)

    def run(self) -> pd.DataFrame:
        (found, reasons), finder = (suggestions := self.ranking.run()), self.ranking.finder
        pictures, guesses = found.pictures, suggestions.guesses
        table = pd.DataFrame(
            {
                "rank": range(1, len(pictures) + 1),
                "name": [*file_stems(pictures).values()],
                "guesses": np.bincount(guesses.boxes["picture"], minlength=len(pictures)),
                "reason": reasons,
                "image": [picture.name for picture in pictures],  # exports are passed on
                "frame": pd.array([picture.frame for picture in pictures], dtype="Int64"),
            }
        )
        settings = finder.settings(found) if finder else {"models": {}}
        with staged(self.out, overwrite=self.overwrite) as draft:
            write_for_review(found, self.format, settings, draft, self.out)
            write_table(table, draft / TABLE)
        return table


@counting_left_out()
def suggest_boxes(
    pool: Location | Sequence[Location],
    out: str | os.PathLike[str],
    *,
    count: int,
    model: MentorLike | None = None,
    labelled: Boxes | Sequence[Boxes] = (),
    classes: Names = "all",
    prompts: Texts | None = None,
    rename: Mapping[str, str] | None = None,
    pool_frames: slice = EVERY_FRAME,
    pool_split: str | None = None,
    queries: Collection[str] = (),
    uploaded_after: str | None = None,
    out_format: str = "voc",
    seed: int = 0,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Export the `count` pictures that are most worth boxing to the folder `out`, and list them.

    The table is ``rank,name,guesses,reason,image,frame``, best first, and is in the folder too.
    Once its boxes are corrected, the folder is a labelled set.

    Parameters
    ----------
    model
        Anything that can be a mentor. It guesses the boxes, and steers the choice to its doubts.
        Of ten pictures or more, every fifth is kept from it, for a study to test on.
    labelled
        One or more sets that have their boxes. Their pictures and copies of them are not offered.
    out_format
        ``voc`` or ``yolo``.

    The other options are those of `run_detect_study`.

    Examples
    --------
    >>> import dkt
    >>> from importlib.resources import files
    >>> clip = files("dkt.demo") / "pedestrians.mp4"
    >>> chosen = dkt.suggest_boxes(clip, "to-box", count=3, pool_frames=slice(20))
    >>> len(chosen), dkt.read_boxes("to-box")
    (3, <BoxSet: 0 boxes on 3 pictures>)
    """
    narrowing = {"frames": pool_frames, "split": pool_split}
    step = Suggest(
        pool,
        out,
        count,
        {**narrowing, "queries": queries, "uploaded_after": uploaded_after},
        labelled=labelled,
        out_format=out_format,
        overwrite=overwrite,
        model=model,
        classes=classes,
        prompts=prompts,
        rename=rename,
        seed=seed,
    )
    return run_step(step)


def _with_labelled(
    pool: list[Picture], labelled: Sequence[Picture], folder: Path
) -> tuple[list[Picture], set[Picture], dict[Picture, int]]:
    """Return the pool and the labelled pictures, those not to offer, and all their digests.

    A still stands for the frame that it is named after. Other frames of a fixed camera pass for
    its copies, so they are only put last.
    """
    labelled = list(dict.fromkeys(labelled))
    named = covered(BoxSet(labelled, pd.DataFrame()), pool, by_number=False).pictures
    places = {picture.place for picture in pool}
    pictures = pool + [picture for picture in labelled if picture.place not in places]
    signatures, done = signatures_of(pictures, folder), {p.place for p in (*labelled, *named)}
    is_done = np.array([picture.place in done for picture in pictures], bool)
    photos = np.flatnonzero(~is_done & [picture.frame is None for picture in pictures])
    is_done[photos] = find_copies(signatures[photos], signatures[is_done]) >= 0
    is_done |= np.isin(signatures["digest"], signatures["digest"][is_done])
    digests = dict(zip(pictures, signatures["digest"].tolist(), strict=True))
    return pictures, {*compress(pictures, is_done)}, digests


def _doubt(found: BoxSet) -> tuple[np.ndarray, list[str]]:
    """Return a weight and a reason for each picture. A box is in doubt near its threshold."""
    boxes = found.boxes.dropna(subset="score")
    scores = boxes["score"].to_numpy()
    both = np.array([scores, boxes["label"].map(found.thresholds).to_numpy(float)])
    if (middle := neutral(scores)) > 0 and scores.max(initial=0) <= 2 * middle:
        both = logit((both / (2 * middle)).clip(1e-6, 1 - 1e-6))
    else:
        both /= _MARGIN
    boxes = boxes.assign(doubt=np.exp(-np.square(both[0] - both[1])))
    ranked = boxes.sort_values("doubt", ascending=False, kind="stable").groupby("picture")
    most = ranked.head(_DOUBTS_COUNTED)
    sums = np.bincount(most["picture"], most["doubt"], len(found.pictures))
    sure = np.bincount(found.boxes["picture"][is_sure(found)], minlength=len(found.pictures))
    reasons = [f"for variety; the model {'is sure' if n else 'finds nothing'}" for n in sure]
    for box in ranked.head(1).query(f"doubt > {_UNSURE}").itertuples():
        reasons[box.picture] = f"the model is unsure of a box: {box.label} at {box.score:.2f}"
    return _NO_DOUBT + np.sqrt(sums), reasons
