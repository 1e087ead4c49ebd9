"""Training a detector: the latent SVM of Felzenszwalb et al. (2010, sections 4 and 5).

It goes in rounds. In each, workers find examples, and the driver solves the SVMs and keeps a
checkpoint.
"""

import json
import logging
import math
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from dkt.core.errors import InputError, LeftOut, collecting_left_out, record_left_out
from dkt.core.keys import fingerprint
from dkt.core.text import safe_name
from dkt.detect.hog.component import length_of, stack, unstack
from dkt.detect.hog.detector import ClassModel, HogDetector
from dkt.detect.hog.features import CHANNELS
from dkt.detect.hog.mining import (
    LEAST_POSITIVE_OVERLAP,
    Miner,
    Scene,
    batch_scenes,
    decode_scenes,
    list_scenes,
)
from dkt.detect.hog.pyramid import scale_of
from dkt.detect.hog.shapes import blank_views, finest_level, orient, with_parts
from dkt.detect.hog.solver import Cache, fit_view, held_out_scores, svm_cost
from dkt.detect.model import kept_marks
from dkt.io.annotations.box_set import BoxSet
from dkt.io.paths import stamps
from dkt.runtime.checkpoint import Arrays
from dkt.runtime.plan import Plan, seconds_of
from dkt.runtime.stage import Stage, Unit, Work

logger = logging.getLogger(__name__)
# The pictures mined in each of the rounds that also choose the positives anew.
_ROOT_ROUNDS = (16, 48, 96)
_PART_ROUNDS = (32, 64, 128, 160)
_SWEEP_ROUND = 320  # pictures
_LEVELS_MINED = 1000  # pictures times levels an octave, which is kept from 2 to 5
_CONVERGED = 0.05  # the rise of the objective over a whole pass
_MOST_PASSES = 4
CACHE_BYTES = 2**28
"""What the examples of all views may take between rounds."""
_NEGATIVES_A_ROUND = 6000

Batches = Sequence[Sequence[Scene]]


class _Form(NamedTuple):
    """What sets a kind of detector apart. A view of a part model is a mirrored pair."""

    most_views: int
    boxes_a_view: int  # with fewer, there are fewer views
    context: float  # cells around the box
    missed: float  # the percentage of boxes too small to find; parts make enlarging dear


_FORMS = {
    "template": _Form(most_views=1, boxes_a_view=1, context=1, missed=10),
    "mixture": _Form(most_views=3, boxes_a_view=1, context=1, missed=10),
    "dpm": _Form(most_views=3, boxes_a_view=60, context=0, missed=20),
}


@dataclass(frozen=True)
class Round:
    """What a round does before it solves the SVMs.

    It adds parts if told to, finds new `positives` if there are any batches of them, and mines
    `negatives` at `levels` an octave.
    """

    positives: Batches
    negatives: Batches
    levels: int
    adds_parts: bool = False

    @property
    def pictures(self) -> int:
        """The number of pictures that the round looks at."""
        return sum(map(len, [*self.positives, *self.negatives]))


@dataclass(frozen=True)
class Schedule:
    """Rounds that choose positives and mine few pictures, then passes over all the pictures."""

    latent: list[Round]
    sweep: list[Round]

    @classmethod
    def of(
        cls, scenes: Sequence[Scene], parts: bool, most_boxes: int, rng: np.random.Generator
    ) -> Self:
        """Lay out the rounds. Of more than `most_boxes` boxes, a random sample is learnt from."""
        positives = batch_scenes(_sample_boxes(scenes, most_boxes, rng))
        mined = [scene for scene in scenes if scene.has_background]
        levels = int(np.clip(_LEVELS_MINED // len(mined), 2, 5))
        batches = batch_scenes(mined)
        latent = [
            Round(positives, _first(_shuffled(batches, rng), size), levels)
            for size in _ROOT_ROUNDS + (_PART_ROUNDS if parts else ())
        ]
        if parts:
            latent[len(_ROOT_ROUNDS)] = replace(latent[len(_ROOT_ROUNDS)], adds_parts=True)
        sweep, remaining = [], _shuffled(batches, rng)
        size = len(mined) / -(-len(mined) // _SWEEP_ROUND)
        while remaining:
            sweep.append(Round((), _first(remaining, size), levels))
            remaining = remaining[len(sweep[-1].negatives) :]
        return cls(latent, sweep)

    @property
    def levels(self) -> int:
        """The levels an octave that are mined."""
        return self.sweep[0].levels

    @property
    def certain_rounds(self) -> list[Round]:
        """The rounds that every training has."""
        return [*self.latent, *self.sweep, self.sweep[0]]

    @property
    def expected_pictures(self) -> int:
        """The pictures that those rounds look at."""
        return sum(task.pictures for task in self.certain_rounds)

    @property
    def most_rounds(self) -> int:
        """The number of rounds after which training stops, converged or not."""
        return len(self.latent) + _MOST_PASSES * len(self.sweep)

    def next_round(self, objectives: Sequence[float]) -> Round | None:
        """Return the round that follows those with these objectives, or None at convergence.

        Once every picture has been mined, each round tells what a whole pass would still add.
        """
        done = len(objectives)
        if done < len(self.latent):
            return self.latent[done]
        swept = done - len(self.latent)
        if swept > len(self.sweep):
            last = self.sweep[(swept - 1) % len(self.sweep)]
            share = last.pictures / sum(task.pictures for task in self.sweep)
            if objectives[-1] <= objectives[-2] * (1 + _CONVERGED * share):
                return None
        return self.sweep[swept % len(self.sweep)] if done < self.most_rounds else None


@dataclass(frozen=True, eq=False)
class State:
    """Training between two rounds. `objectives` has the SVMs' summed objective after each."""

    miner: Miner
    caches: tuple[Cache, ...]
    objectives: tuple[float, ...] = ()

    @classmethod
    def blank(cls, miner: Miner) -> "State":
        """Return a state that has no examples."""
        return cls(miner, tuple(Cache.empty(view) for view in miner.views))

    def to_arrays(self) -> Arrays:
        """Return all that changes from round to round."""
        arrays = stack(self.miner.views)
        for index, cache in enumerate(self.caches):
            arrays |= {f"{name}{index}": array for name, array in cache.arrays().items()}
        return arrays | {"objectives": np.array(self.objectives)}

    def restored(self, arrays: Arrays) -> "State":
        """Return the state of this training that gave `arrays`."""
        caches = tuple(
            Cache(*(arrays[f"{name}{index}"] for name in cache.arrays()))
            for index, cache in enumerate(self.caches)
        )
        miner = replace(self.miner, views=unstack(arrays))
        return State(miner, caches, tuple(arrays["objectives"].tolist()))


def fit(
    examples: Mapping[str, BoxSet], kind: str, *, folder: Path | None = None, seed: int = 0
) -> HogDetector:
    """Train a model of each class, as `Trainer.fit` describes. No cluster changes the result."""
    with ExitStack() as exits:
        folder = folder or Path(exits.enter_context(tempfile.TemporaryDirectory(prefix="dkt-")))
        models = (_fit_class(boxes, label, kind, folder, seed) for label, boxes in examples.items())
        return HogDetector(tuple(models))


def plan(
    examples: Mapping[str, BoxSet], kind: str, *, folder: Path | None = None, seed: int = 0
) -> list[Plan]:
    """Return what `fit` needs for the classes that it has not finished."""
    plans = []
    for label, boxes in examples.items():
        scenes = list_scenes(boxes.of_class(label))
        with collecting_left_out():
            is_done = folder and _stage(scenes, label, kind, folder, seed).saved("model")
        plans += [] if is_done else [_plan_class(scenes, label, kind)]
    return plans


def _fit_class(boxes: BoxSet, label: str, kind: str, folder: Path, seed: int) -> ClassModel:
    scenes = list_scenes(boxes := boxes.of_class(label))
    state, schedule = _begin(scenes, label, kind, seed)

    def train() -> Arrays:
        model = _finish(_run_rounds(stage, state, schedule, label), scenes, label, seed)
        stage.clear()
        attrs = model.attrs
        attrs["training"]["marks"] = kept_marks(boxes)
        return stack(model.components) | {"attrs": np.array(json.dumps(attrs))}

    with _stage(scenes, label, kind, folder, seed, schedule.expected_pictures) as stage:
        if (arrays := stage.saved("model")) is None:
            arrays = stage.step("model", train, count=0)
        else:
            stage.skip(schedule.expected_pictures)
    return ClassModel.from_stored(arrays, json.loads(arrays["attrs"].item()))


def _stage(
    scenes: Sequence[Scene], label: str, kind: str, folder: Path, seed: int, total: int = 0
) -> Stage:
    sources = dict.fromkeys(scene.picture.source for scene in scenes)
    boxes = [(s.picture.source, str(s), s.boxes, s.ignored) for s in scenes]
    key = fingerprint(seed, stamps(sources), boxes)
    place = folder / f"{safe_name(label)}-{kind}-{key[:16]}"
    return Stage(f"train {label}", place, key, total=total)


def _run_rounds(stage: Stage, state: State, schedule: Schedule, label: str) -> State:
    """Train to convergence, from the last sound checkpoint on."""
    with collecting_left_out() as left_out:
        state = _resume(stage, state, schedule)
        while task := schedule.next_round(state.objectives):
            state = _advance(stage, state, task, list(left_out))
            _check_examples(state, task, label, left_out)
    record_left_out(left_out)
    return state


def _plan_class(scenes: Sequence[Scene], label: str, kind: str) -> Plan:
    state, schedule = _begin(scenes, label, kind, 0)
    miner, sample = state.miner, scenes[:: math.ceil(len(scenes) / 4)]
    if miner.paired:
        miner = replace(miner, views=tuple(with_parts(view) for view in miner.views))
    pixels = max((packed.size for _, packed in decode_scenes(sample)), default=0)
    cells = pixels * scale_of(miner.finest_level) ** 2 / (16 if miner.paired else 64)
    pictures = schedule.expected_pictures

    def estimate() -> float:
        mine = seconds_of(lambda: miner.negatives(sample, schedule.levels, 1))
        return mine * pictures / len(sample)

    memory = int(cells * CHANNELS * 4 * (schedule.levels + 2))
    tasks = sum(len(task.positives) + len(task.negatives) for task in schedule.certain_rounds)
    name = f"train {label}"
    return Plan(name, pictures, "images", tasks, memory, 0, estimate, scratch=4 * CACHE_BYTES)


def _begin(scenes: Sequence[Scene], label: str, kind: str, seed: int) -> tuple[State, Schedule]:
    """Take the detector's form from the boxes, and lay out the rounds."""
    boxes = np.concatenate([scene.boxes for scene in scenes])
    if not len(boxes):
        raise InputError(
            f"Every box of class {label!r} is marked difficult or ignored, or has no area. "
            "Give some boxes to learn from."
        )
    if not any(scene.has_background for scene in scenes):
        raise _no_background(label)
    rng = np.random.default_rng(seed)
    form = _FORMS[kind]
    count = min(max(len(boxes) // form.boxes_a_view, 1), form.most_views)
    views = blank_views(boxes, count, form.context, rng)
    miner = Miner(tuple(views), kind == "dpm", finest_level(boxes, views, form.missed))
    longest = max(length_of(with_parts(view) if miner.paired else view) for view in views)
    most_boxes = CACHE_BYTES // 3 // (2 * longest)
    return State.blank(miner), Schedule.of(scenes, miner.paired, most_boxes, rng)


def _resume(stage: Stage, state: State, schedule: Schedule) -> State:
    """Return the state after the last round that has a sound checkpoint."""
    for number in reversed(range(schedule.most_rounds)):
        if arrays := stage.saved(number):
            stage.skip(sum(task.pictures for task in schedule.certain_rounds[: number + 1]))
            return state.restored(arrays)
    return state


def _check_examples(state: State, task: Round, label: str, left_out: Iterable[LeftOut]) -> None:
    if any((cache.labels > 0).any() for cache in state.caches):
        return
    lost = {entry.name: entry for entry in left_out}
    places = [scene.picture.place for batch in task.positives for scene in batch]
    if places and all(place in lost for place in places):
        first = lost[places[0]]
        raise InputError(
            f"No picture with a box of class {label!r} can be read. "
            f"{first.detail or f'{first.name} is {first.reason}.'}"
        )
    raise InputError(
        f"No box of class {label!r} can be learnt from: none is overlapped "
        f"{LEAST_POSITIVE_OVERLAP:.0%} by a window. The smallest that can be found is "
        f"{state.miner.model.min_size:.0f} pixels tall. Check the boxes' units."
    )


def _no_background(label: str) -> InputError:
    return InputError(
        f"No picture shows what is not of class {label!r}: boxes fill them all. Add whole scenes "
        "with every object of the class boxed, or pictures without one."
    )


def _finish(state: State, scenes: Sequence[Scene], label: str, seed: int) -> ClassModel:
    """Name the model, set its threshold, and record how it was trained."""
    given, kind = sum(len(scene.boxes) for scene in scenes), state.miner.model.kind
    used = sum(int((cache.labels > 0).sum()) for cache in state.caches)
    if not any((cache.labels < 0).any() for cache in state.caches):
        raise _no_background(label)
    logger.info("%s: the %s learnt from %d of %d boxes.", label, kind, used, given)
    costs = [svm_cost(cache, state.miner.paired) for cache in state.caches]
    training = {
        "seed": seed,
        "pictures": len(scenes),
        "boxes_given": given,
        "boxes_used": used,
        "rounds": len(state.objectives),
        "svm_cost": costs,
    }
    threshold = _operating_threshold(state, costs, given)
    return replace(state.miner.model, label=label, threshold=threshold, training=training)


def _operating_threshold(state: State, costs: Sequence[float], given: int) -> float:
    """Return the threshold that has the best F1 on the cached examples, cross-validated."""
    labels = np.concatenate([cache.labels for cache in state.caches])
    scores = np.concatenate(list(map(held_out_scores, state.miner.views, state.caches, costs)))
    order = np.argsort(-scores, kind="stable")
    f1 = np.cumsum(labels[order] > 0) / (given + np.arange(1, len(order) + 1))
    f1[scores[order] < -1] = 0  # the cache lacks the negatives outside the margin
    return float(scores[order[f1.argmax() :][:2]].mean())


def _sample_boxes(scenes: Sequence[Scene], most: int, rng: np.random.Generator) -> list[Scene]:
    """Return the scenes that have boxes, thinned to about `most` boxes."""
    share = most / sum(len(scene.boxes) for scene in scenes)
    thinned = [replace(s, boxes=s.boxes[rng.random(len(s.boxes)) < share]) for s in scenes]
    return [scene for scene in thinned if len(scene.boxes)]


def _shuffled(batches: Batches, rng: np.random.Generator) -> Batches:
    return [batches[place] for place in rng.permutation(len(batches))]


def _first(batches: Batches, pictures: float) -> Batches:
    """Return the fewest batches from the front that hold so many pictures."""
    held = np.cumsum([len(batch) for batch in batches])
    return batches[: int(np.searchsorted(held, pictures)) + 1]


def _advance(stage: Stage, state: State, task: Round, left_out: Sequence[LeftOut]) -> State:
    """Do a round, unless its checkpoint exists, and delete what that makes needless.

    A checkpoint lists what earlier rounds `left_out` too, so it lapses once any of that is read.
    """
    number = len(state.objectives)

    def compute() -> Arrays:
        record_left_out(left_out)
        return _compute(stage, state, task).to_arrays()

    arrays = stage.step(number, compute, count=0)
    for sort, batches in ("positives", task.positives), ("negatives", task.negatives):
        for unit in _units(state, sort, batches):
            stage.drop(unit.identity)
    stage.drop(number - 2)
    return state.restored(arrays)


def _compute(stage: Stage, state: State, task: Round) -> State:
    number, miner, caches = len(state.objectives), state.miner, list(state.caches)
    if task.adds_parts:
        miner = replace(miner, views=tuple(with_parts(view) for view in miner.views))
        caches = [Cache.empty(view) for view in miner.views]
    if task.positives:
        found = _gather(stage, miner.positives, _units(state, "positives", task.positives))
        if miner.paired and number == 0:
            found = [orient(view, rows) for view, rows in zip(miner.views, found, strict=True)]
        caches = [cache.with_positives(rows) for cache, rows in zip(caches, found, strict=True)]
    most = -(-_NEGATIVES_A_ROUND // sum(map(len, task.negatives)))
    work = partial(miner.negatives, levels=task.levels, most=most)
    found = _gather(stage, work, _units(state, "negatives", task.negatives))
    views, objective = [], 0.0
    costs = [svm_cost(cache, miner.paired) for cache in caches]
    for index, view in enumerate(miner.views):
        view, cache, own = fit_view(view, caches[index].with_negatives(found[index]), costs[index])
        views.append(view)
        caches[index] = cache.pruned(CACHE_BYTES // len(caches))
        objective += own
    stage.report(round=number + 1, examples=sum(len(cache.labels) for cache in caches))
    return State(replace(miner, views=tuple(views)), tuple(caches), (*state.objectives, objective))


def _units(state: State, sort: str, batches: Batches) -> list[Unit]:
    reached = len(state.objectives), state.miner.model.fingerprint
    return [
        Unit(f"{sort} from {batch[0]} on", batch, (reached, sort, [s.picture.place for s in batch]))
        for batch in batches
    ]


def _gather(stage: Stage, work: Work, units: Sequence[Unit]) -> list[np.ndarray]:
    """Return each view's examples, in the order of the units whichever workers found them."""
    parts = list(stage.map(work, units))
    return [np.concatenate([part[view] for part in parts]) for view in parts[0]]
