"""Training a network, in rounds.

In each round every worker takes steps of its own from the same weights, and the driver averages
what comes back and keeps a checkpoint. The rate of learning stays level while held-out pictures
show gains, and then falls to nothing.
"""

import json
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from distributed import KilledWorker

from dkt.core.boxes import CORNERS, EVERYWHERE, areas
from dkt.core.errors import InputError, collecting_left_out, record_left_out
from dkt.core.keys import fingerprint
from dkt.core.text import some
from dkt.detect.model import kept_marks
from dkt.detect.neural.crops import TILES_A_CROP, Share, chances, worth
from dkt.detect.neural.detector import ClassModel, Graph, NeuralDetector
from dkt.detect.neural.held_out import can_stop, hold_out, judge
from dkt.detect.neural.schedule import BATCH, LEAST_BATCH, Leg, Schedule, ending
from dkt.detect.neural.tiles import Sizes, Tile, cut_tiles
from dkt.detect.splits import Groups
from dkt.detect.units import noun_for, picture_units, stable_batches
from dkt.io.annotations.box_set import BoxSet, concatenate
from dkt.io.paths import stamp
from dkt.runtime.checkpoint import Arrays
from dkt.runtime.dispatch import dispatch
from dkt.runtime.plan import Plan, seconds_of
from dkt.runtime.stage import Stage
from dkt.runtime.workers import cluster_resources, current_client, planned_workers, wanting

BACKBONE = "timm/mobilenetv4_conv_small.e2400_r224_in1k"

_AVERAGED = 0.1  # the last share of training so far, over which the model's weights are averaged
_CURVE, _MOST_POINTS = ("epoch", "loss", "held_out_ap"), 200
_TASK_BYTES, _BYTES_A_PIXEL = 800 * 2**20, 250  # torch, and a batch with its gradients
_JPEG_BYTES = 0.6  # of a tile, for each pixel at the network's scale


def plan(
    examples: Mapping[str, BoxSet], kind: str, *, folder: Path | None = None, **settings: Any
) -> list[Plan]:
    """Return what `fit` has still to do, if it does not stop early."""
    training, state = Training(examples, **settings), None
    pictures, sizes = training.examples.pictures, training.sizes
    sure, each = training.examples.boxes.query("~ignore")["picture"], sizes.tiles_a_picture
    with_objects = int(sure.value_counts().clip(upper=each).sum())
    schedule = Schedule.of(worth(len(pictures) * each, with_objects), training.epochs)
    if folder:
        with collecting_left_out():
            if (stage := training.stage(folder)).saved("model"):
                return []
        state = _checkpoint(stage, schedule)
    training.start()  # so that a wrong backbone shows before any mentor is asked
    rounds = int(state["end"] - state["round"]) if state else schedule.rounds
    workers = cluster_resources().workers if current_client() else schedule.most_workers
    leg, crops = schedule.leg(0, schedule.rounds, workers), rounds * schedule.crops
    memory = _TASK_BYTES + leg.batch * sizes.crop**2 * (_BYTES_A_PIXEL + len(examples))
    disk = 0 if state else int(len(pictures) * sizes.side**2 * _JPEG_BYTES)
    estimate = partial(training.seconds, crops)
    tasks, decoded = len(stable_batches(pictures)), int(12 * sizes.area)
    return [
        Plan("cut tiles", len(pictures), noun_for(pictures), tasks, decoded),
        Plan("train", crops, "crops", rounds * leg.replicas, memory, 0, estimate, scratch=disk),
    ]


def fit(
    examples: Mapping[str, BoxSet], kind: str, *, folder: Path | None = None, **settings: Any
) -> NeuralDetector:
    """Train one network for all the classes. The `settings` are those of `Training`."""
    training = Training(examples, **settings)
    with ExitStack() as exits:
        folder = folder or Path(exits.enter_context(tempfile.TemporaryDirectory(prefix="dkt-")))
        stage = training.stage(folder)
        stored = stage.saved("model") or training.run(stage)
    graph, sizes = Graph(stored["onnx"].tobytes(), len(examples)), training.sizes
    model = partial(ClassModel, graph=graph, scale=sizes.scale, area=sizes.area)
    return NeuralDetector(tuple(model(**record) for record in json.loads(str(stored["classes"]))))


@dataclass
class Training:
    """What a network is to learn: each class's boxes are `given`, as `Trainer` describes."""

    given: Mapping[str, BoxSet]
    seed: int = 0
    backbone: str | None = None
    epochs: int | None = None
    groups: Groups = field(default_factory=dict)
    signatures: Path | None = None

    @cached_property
    def examples(self) -> BoxSet:
        """All boxes on all pictures. A picture that a class's set lacks says nothing of it."""
        sets = {name: boxes.of_class(name, required=False) for name, boxes in self.given.items()}
        every = concatenate([*sets.values()])
        table = every.boxes[areas(every.boxes[CORNERS].to_numpy()) > 0]
        tables = [table := table.assign(ignore=table["ignore"] | table["crowd"])]
        if lacking := sets.keys() - set(table["label"][~table["ignore"]]):
            raise InputError(
                f"Every box of {some(sorted(lacking))} is marked difficult or ignored, or has no "
                "area. Give some boxes to learn from."
            )
        for name, boxes in sets.items():
            known = {picture.place for picture in boxes.pictures}
            places = [n for n, picture in enumerate(every.pictures) if picture.place not in known]
            cover = {"label": name, "ignore": True, **dict(zip(CORNERS, EVERYWHERE, strict=True))}
            tables.append(BoxSet((), pd.DataFrame({"picture": places, **cover})).boxes)
        return BoxSet(every.pictures, pd.concat(tables), tuple(sets), bursts=every.bursts)

    @cached_property
    def sizes(self) -> Sizes:
        """The scale and the crops that suit the objects."""
        return Sizes.for_objects(self.examples)

    @property
    def _files(self) -> object:
        """The backbone's name, and the stamps of its files if it is a folder."""
        home = Path((self.backbone or BACKBONE).removeprefix("hf:")).expanduser()
        return home, [stamp(file) for file in sorted(home.glob("*"))]

    def stage(self, folder: Path) -> Stage:
        """Return where its checkpoints and its model are kept."""
        pictures = [unit.identity for unit in picture_units(self.examples.pictures)]
        boxes = self.examples.declared, pd.util.hash_pandas_object(self.examples.boxes).to_numpy()
        key = fingerprint(self._files, pictures, boxes, self.epochs, self.seed, self.groups)
        return Stage("train", folder / f"neural-{key[:16]}", key, noun="crops")

    def seconds(self, crops: int) -> float:
        """Return the processor time for so many crops, from a few steps."""
        sure = self.examples.boxes.query("~ignore")
        sample = self.examples.take(sure["picture"].unique()[:LEAST_BATCH])
        leg = Leg(1, 1, LEAST_BATCH, np.zeros(3), 0.5)
        with tempfile.TemporaryDirectory(prefix="dkt-") as folder, collecting_left_out():
            tiles = cut_tiles(sample, self.sizes.scale, Path(folder))
            if not any(tile.objects.sure.any() for tile in tiles):
                return 0.0
            (share,) = self._shares(tiles, chances(tiles), leg)
            seconds = seconds_of(partial(_replica().learn, *self.start(), share))
        return seconds * crops / (len(leg.rates) * leg.batch)

    def run(self, stage: Stage) -> Arrays:
        """Train from the last checkpoint on, and return the model as it is kept."""
        (network, state), work = self.start(), stage.folder / "pictures"
        with collecting_left_out() as left_out:
            every = cut_tiles(self.examples, self.sizes.scale, work)
            tiles, held = hold_out(
                every, self.examples, self.groups, self.seed, self.signatures or work / "signatures"
            )
        record_left_out(left_out)
        learnt = {number for tile in tiles for number in tile.objects.classes[tile.objects.sure]}
        if lacking := [name for number, name in enumerate(self.given) if number not in learnt]:
            raise InputError(
                f"No box of {some(lacking)} lies inside a picture that can be read. Check the "
                "pictures, and the boxes' units."
            )
        with_objects = sum(bool(tile.objects.sure.any()) for tile in every)
        schedule = Schedule.of(worth(len(every), with_objects), self.epochs)
        counts = {"round": np.array(0), "end": np.array(schedule.rounds), "steps": np.array(0)}
        state |= {"average": state["weights"], "curve": np.empty((0, len(_CURVE))), **counts}
        odds = chances(tiles)

        def finish() -> dict[str, Any]:
            record_left_out(left_out)  # so that the model lapses once they can be read
            return self._finish(network, state, tiles, held)

        with stage, wanting(schedule.most_workers):
            state = _checkpoint(stage, schedule) or state
            stage.skip(int(state["round"]) * schedule.crops)
            reserve = 0  # the checkpoint before the last
            workers = 0  # never fewer, so that a lost node does not change the model
            while (done := int(state["round"])) < (end := int(state["end"])):
                stage.expect(end * schedule.crops)
                leg = schedule.leg(done, end, workers := max(workers, planned_workers()))
                shares = self._shares(tiles, odds, leg, int(state["steps"]))
                advance = partial(self._advance, network, state, schedule, leg, shares, held)
                state = stage.step(leg.until, advance, count=(leg.until - done) * schedule.crops)
                stage.drop(reserve)
                reserve = done
                latest = pd.DataFrame(state["curve"], columns=_CURVE).ffill().iloc[-1]
                stage.report(**latest.dropna().to_dict())
            stored = stage.step("model", finish, count=0)
            for number in range(end + 1):
                stage.drop(number)
            shutil.rmtree(work)
        return stored

    def start(self) -> tuple[Any, Arrays]:
        """Return the untrained network, and the vectors of its weights and of Adam."""
        backbone = self.backbone, fingerprint(self._files)
        network, state = _untrained(_replica(), *backbone, len(self.given), self.seed)
        return network, dict(state)

    def _shares(
        self, tiles: Sequence[Tile], odds: np.ndarray, leg: Leg, steps: int = 0
    ) -> list[Share]:
        """Draw each worker's tiles."""
        rng = np.random.default_rng([self.seed, leg.until])
        shape = leg.replicas, len(leg.rates) * leg.batch * TILES_A_CROP
        draws = zip(rng.choice(len(tiles), shape, p=odds), rng.spawn(shape[0]), strict=True)
        share = partial(Share, leg, self.sizes.crop, steps)
        return [share([tiles[n] for n in drawn], own) for drawn, own in draws]

    def _advance(
        self,
        network: Any,
        state: Arrays,
        schedule: Schedule,
        leg: Leg,
        shares: Sequence[Share],
        held: Sequence[Tile],
    ) -> dict[str, Any]:
        """Return the state after a leg."""
        done, steps, sums = int(state["round"]), int(state["steps"]), dict[str, Any]()
        needed = {name: state[name] for name in ("weights", "momentum", "variance")}
        learn = partial(_replica().learn, network, needed)
        for _, result in _on_workers("train", learn, shares):
            sums = {name: sums.get(name, 0) + np.float64(x) for name, x in result.items()}
        new = {name: np.float32(total / leg.replicas) for name, total in sums.items()}
        if not np.isfinite(new["weights"]).all():
            raise InputError("Training has diverged. Try another --backbone, or another --seed.")
        fresh = min(1, (leg.until - done) / (_AVERAGED * leg.until))
        average, aps = state["average"] + fresh * (new["weights"] - state["average"]), pd.Series()
        if held and schedule.is_checked(done, leg.until):
            aps = self._judge(network, average, held)[["ap50", "ap75"]].mean(axis=1)
        epoch, end = leg.until * schedule.crops / schedule.epoch, int(state["end"])
        curve = np.vstack([state["curve"], np.array([epoch, new.pop("loss"), aps.mean()])])
        if len(aps) and can_stop(held):
            figures = curve[np.isfinite(curve[:, 2]), 2].tolist()
            end = ending(figures, leg.until, end, of_all_classes=aps.notna().all())
        counts = {"round": leg.until, "end": end, "steps": steps + len(leg.rates)}
        return state | new | {"average": average, "curve": curve} | counts

    def _judge(self, network: Any, weights: np.ndarray, held: Sequence[Tile]) -> pd.DataFrame:
        distinct = list({id(tile): tile for tile in held}.values())
        count = min(cluster_resources().workers, math.ceil(len(distinct) / BATCH))
        parts, found = [distinct[n::count] for n in range(count)], dict[int, Any]()
        for n, answers in _on_workers("check", partial(_replica().answer, network, weights), parts):
            found.update(zip(map(id, parts[n]), answers, strict=True))
        return judge([found[id(tile)] for tile in held], held, len(self.given))

    def _finish(
        self, network: Any, state: Arrays, tiles: Sequence[Tile], held: Sequence[Tile]
    ) -> dict[str, Any]:
        curve = [dict(zip(_CURVE, map(_figure, row), strict=True)) for row in state["curve"]]
        step = math.ceil(len(curve) / _MOST_POINTS)
        shared = {
            "seed": self.seed,
            "backbone": Path((self.backbone or BACKBONE).removeprefix("hf:")).name,
            "input_size": round(self.sizes.side),
            "epochs": curve[-1]["epoch"],
            "held_out": len({tile.picture for tile in held}),
            "curve": [row for n, row in enumerate(curve, 1) if row["held_out_ap"] or not n % step],
        }
        learnt = self.examples.take(sorted({tile.picture for tile in tiles})).boxes.query("~ignore")
        figures, records = self._judge(network, state["average"], held), []
        for number, (label, boxes) in enumerate(self.given.items()):
            training = shared | {
                "pictures": len(boxes.pictures),
                "boxes_given": int(np.sum(~boxes.boxes["ignore"])),
                "boxes_used": int(np.sum(learnt["label"] == label)),
                "held_out_ap": _figure(figures["ap50"][number]),
                "marks": kept_marks(boxes),
            }
            threshold = _figure(figures["threshold"][number])
            records.append(
                {"label": label, "number": number, "threshold": threshold, "training": training}
            )
        content = _replica().to_onnx(network, state["average"])
        return {"onnx": np.frombuffer(content, np.uint8), "classes": json.dumps(records)}


def _replica() -> Any:
    """Import what needs torch."""
    try:
        from dkt.detect.neural import replica
    except ImportError as error:
        raise InputError(
            f"Training a network needs torch and timm ({error}). Install dkt's hf extra: "
            "pip install '.[hf]' in dkt's folder."
        ) from None
    return replica


@lru_cache(1)
def _untrained(
    replica: Any, backbone: str | None, version: str, classes: int, seed: int
) -> tuple[Any, Arrays]:
    """Build a network once for the plans and the runs, while its files keep their `version`."""
    name = backbone or BACKBONE
    try:
        network, state = replica.start(name, classes, seed)
        if backbone:  # one that cannot be converted is not worth training
            network.to_onnx()
    except Exception as error:  # timm and the hub's client raise many kinds
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise InputError(
            f"The backbone {name} cannot be loaded: {cause}. Give --backbone the name or the "
            "folder of one of timm's convolutional networks, such as resnet18."
        ) from None
    return network, state


def _checkpoint(stage: Stage, schedule: Schedule) -> Arrays | None:
    """Return the state after the last round that is saved."""
    return next(filter(None, map(stage.saved, range(schedule.rounds, 0, -1))), None)


def _on_workers(
    name: str, work: Callable[[Any], Any], shares: Sequence[Any]
) -> Iterator[tuple[int, Any]]:
    """Yield the number and the result of each share, in any order."""
    try:
        with closing(dispatch(name, work, shares)) as results:
            for index, result in results:
                if isinstance(result, KilledWorker):
                    raise result
                yield index, result
    except ImportError as error:
        raise InputError(f"A worker cannot train ({error}). Install the hf extra there.") from None


def _figure(value: float) -> float | None:
    return None if math.isnan(value) else round(float(value), 3)
