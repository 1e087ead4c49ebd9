"""The review of a pool's frames: which are lined up, and what an edit of their boxes means."""

import logging
import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dkt.core.boxes import CORNERS, clip
from dkt.core.errors import InputError, counting_left_out
from dkt.core.keys import fingerprint
from dkt.detect.folders import is_detector
from dkt.detect.mentors import MentorLike
from dkt.detect.mentors.stored import Boxes, read_boxes
from dkt.detect.model import load_detector
from dkt.detect.options import Names, Texts, one_or_more
from dkt.detect.pool import Pool
from dkt.detect.steering import FOR_TESTING
from dkt.detect.suggest import Ranking, Suggestions
from dkt.io.annotations.box_set import BLIND, STEERED
from dkt.io.output import work_folder
from dkt.io.paths import Location
from dkt.io.pictures import EVERY_FRAME, picture_size
from dkt.report.verdict import Verdict, Word, free
from dkt.review.coco import REVIEWED, CocoFile, moved, pixels_of, rounded
from dkt.review.label_file import State, mark_as_users
from dkt.review.server import ReviewPage, close_page
from dkt.review.session import Reply, Session
from dkt.runtime.plan import Plan, run_step
from dkt.runtime.workers import Resources

logger = logging.getLogger(__name__)

_SKIPPED = "skipped"
_LINED_UP, _LINED_UP_IF_SLOW = 100, 20  # The page waits until a model has seen five times as many.


@counting_left_out()
def review_boxes(
    pool: Location | Sequence[Location],
    out: str | os.PathLike[str],
    *,
    classes: Names,
    model: MentorLike | None = None,
    count: int | None = None,
    labelled: Boxes | Sequence[Boxes] = (),
    prompts: Texts | None = None,
    rename: Mapping[str, str] | None = None,
    pool_frames: slice = EVERY_FRAME,
    pool_split: str | None = None,
    queries: Collection[str] = (),
    uploaded_after: str | None = None,
    seed: int = 0,
    port: int = 0,
) -> ReviewPage:
    """Serve a page on which to box the frames of a pool, and return at once with its address.

    Each edit goes into the COCO file `out` as it is made, and a file that is there is continued.
    Calling this again for the same file closes the earlier page.

    Parameters
    ----------
    count
        How many new frames to line up: by default 100, or 20 for a pretrained or Python model.
    port
        By default a free one.

    The other options are those of `suggest_boxes`.
    """
    close_page(Path(out))
    narrowing: dict[str, Any] = {"frames": pool_frames, "split": pool_split}
    narrowing |= {"queries": queries, "uploaded_after": uploaded_after}
    choice = {"classes": classes, "model": model, "prompts": prompts, "rename": rename}
    step = ReviewFrames(pool, out, count, narrowing, labelled=labelled, seed=seed, **choice)
    return ReviewPage(run_step(step), port)


class ReviewFrames:
    """The step behind `review_boxes`, which chooses the frames and guesses their boxes."""

    def __init__(
        self,
        pool: Location | Sequence[Location],
        out: Location,
        count: int | None,
        narrowing: Mapping[str, Any],
        *,
        labelled: Boxes | Sequence[Boxes] = (),
        **ranking: Any,
    ) -> None:
        self.out, work = Path(out), work_folder(Path(out))
        self.pool = Pool(pool, work / "downloads", **narrowing)
        self.labelled, self.model = one_or_more(labelled), ranking.get("model")
        done = [p for each in self.labelled for p in read_boxes(each).pictures]
        wanted = _LINED_UP if count is None else count
        self.ranking = Ranking(self.pool, wanted, work, labelled=done, **ranking)
        finder = self.ranking.finder
        if count is None and finder and getattr(finder.sources[0], "is_opaque", False):
            self.ranking.count = _LINED_UP_IF_SLOW
        self.file = CocoFile(self.out, self.pool.present(), self.ranking.classes)
        if not (self.file.counts or finder):
            raise InputError("--class all takes its classes from a --model. Name them.")

    def plan(self, available: Resources) -> list[Plan]:
        """Return what the choice needs."""
        return self.ranking.plan(available)

    def run(self) -> "FrameSession":
        """Return the session that a page is served from."""
        mark_as_users(self.out)
        pictures, ranking = self.pool.fetch(), self.ranking
        if not ranking.finder:
            logger.info("You draw every box. With --model owlvit, a network guesses them by name.")
        file = CocoFile(self.out, pictures, ranking.classes) if self.pool.links else self.file
        seen = [p for p in pictures if p not in file.keys or file.keys[p] in file.states]
        ranking.labelled = [*ranking.labelled, *seen]
        try:
            lined_up = ranking.run()
        except InputError as error:
            if not any(map(file.knows, file.states)):
                raise
            file.notices.append(f"No new frame is lined up. {error}")
            return FrameSession(self, file, None)
        if not ranking.classes:
            file.declared += lined_up.guesses.listed_classes
        return FrameSession(self, file, lined_up)


class FrameSession(Session):
    """Boxing frames. Their `keys` are those of the file's frames in the pool, and then the new.

    Each box has a ``decision``: it is a guess, or was accepted, corrected or drawn.
    """

    job = "detect"
    actions = (*Session.actions, "frame", "edit")
    file: CocoFile

    def __init__(self, step: ReviewFrames, file: CocoFile, lined_up: Suggestions | None) -> None:
        self.step, self.file = step, file
        guesses = lined_up.guesses.by_picture() if lined_up else ()
        self.guesses = {file.keys[picture]: rows for picture, rows in guesses}
        reasons = zip(self.guesses, lined_up.reasons if lined_up else (), strict=True)
        steering = {key: BLIND if reason == FOR_TESTING else STEERED for key, reason in reasons}
        self.steering = steering if step.ranking.finder else {}
        self.keys = [*filter(file.knows, file.states), *self.guesses]

    def open(self) -> None:
        super().open()
        self.keys = list(dict.fromkeys([*self.keys, *filter(self.file.knows, self.file.missing)]))
        self.pictures = len(self.keys)
        if not self.file.counts:
            raise InputError("The model names no class. Give each with --class.")

    def pixels(self, number: int, side: int) -> np.ndarray:
        return pixels_of(self.file.pool[self.keys[number]])

    def frame(self, number: int | None = None) -> Reply:
        """Return a frame and its boxes: by default the first that needs work."""
        number = self._next(-1) or 0 if number is None else self.checked(number)
        key = self.keys[number]
        frame = {"id": number, "name": str(self.file.pool[key]), "next": self._next(number)}
        frame["version"] = fingerprint(self.file.states.get(key))
        try:
            state, (width, height) = self._state(key), picture_size(self.file.pool[key])
        except InputError as error:
            return {"frame": frame | {"status": "new", "boxes": [], "fault": str(error)}}
        if state["image"].get("dkt_steering") == BLIND:
            frame["note"] = FOR_TESTING
        boxes = [
            {"id": name, "decision": box["record"].get("dkt_decision", "")}
            | {field: box[field] for field in ("label", "corners", "ignore")}
            for name, box in _by_name(state).items()
        ]
        return {
            "frame": frame
            | {"status": state["status"], "width": width, "height": height, "boxes": boxes}
        }

    def edit(
        self, number: int, version: str, put: list[Reply], remove: list[str], status: str | None
    ) -> Reply:
        """Change some boxes of a frame, and leave the others as another tab may have made them.

        With the `status` "reviewed" its guesses are accepted, and it is labelled. A page whose
        `version` is old has not seen all the boxes, so it only adds boxes and decides on guesses.
        """
        seen = self.frame(self.checked(number))["frame"]
        key, clashes = self.keys[number], version != seen["version"]
        if status == _SKIPPED and (seen["status"] == REVIEWED or "fault" in seen):
            return {"frame": seen}
        state, size = self._state(key), (seen["width"], seen["height"])
        if clashes:
            settled = {box["id"] for box in seen["boxes"] if box["decision"] != "guess"}
            put = [box for box in put if box["id"] not in settled]
            remove = [name for name in remove if name not in settled]
        boxes = {name: box for name, box in _by_name(state).items() if name not in remove}
        labels = self.file.classes_for(box["label"] for box in put)
        for box in put:
            name, corners = str(box["id"]), np.array(box["corners"], float).reshape(1, 4)
            inside = rounded(clip(corners, *size)[0])
            if not (inside[0] < inside[2] and inside[1] < inside[3]):
                raise InputError("A box needs some area inside its picture.")
            old = boxes.get(name) or _new_box(name, labels[box["label"]], inside, "drawn")
            is_kept = rounded(corners[0]) == old["corners"]
            boxes[name] = _edited(old, labels[box["label"]], old["corners"] if is_kept else inside)
        if state["status"] == REVIEWED or (status == REVIEWED and not clashes):
            boxes = {name: _edited(b, b["label"], b["corners"]) for name, b in boxes.items()}
            state = self.file.with_still(key, state) | {"status": REVIEWED}
        else:
            state = state | {"status": _SKIPPED if status == _SKIPPED else "begun"}
        names = list(dict.fromkeys([*self.file.counts, *labels.values()]))
        change = self.file.change({key: state | {"boxes": list(boxes.values())}}, names)
        return self.frame(number) | {"change": change, "clashes": clashes}

    def shown(self, keys: list[str]) -> Reply:
        is_one = len(keys) == 1 and keys[0] in self.keys
        return self.frame(self.keys.index(keys[0])) if is_one else {}

    def progress(self) -> Reply:
        done, left = self._tally()[REVIEWED], sum(map(self._is_open, self.keys))
        return {"progress": f"{done:,} reviewed, {left:,} to go", "frames": self.pictures}

    def verdict(self) -> Verdict:
        tally, counts, step = self._tally(), +self.file.counts, self.step
        frames = f"{tally[REVIEWED]:,}, {tally['empty']:,} of them empty"
        headline, notes = f"Reviewed frames in {step.out}: {frames}. Boxes: {counts.total():,}.", []
        if tally["begun"]:
            notes.append(f"Begun but not confirmed, and so no labels yet: {tally['begun']:,}.")
        if not counts:
            return Verdict(headline, {}, notes, "Confirm frames with boxes, and then train.")
        given: list[Word] = ["--labelled", step.out]
        given += [
            word for each in step.labelled if isinstance(each, str) for word in ("--extend", each)
        ]
        given += [word for name in counts for word in ("--class", name)]
        if isinstance(step.model, str) and is_detector(step.model):
            given += ["--kind", load_detector(step.model).kind]
        command: list[Word] = ["dkt", "detect", "train", *given, "--out", free(Path("model"))]
        advice = "Train a detector on them. --extend adds other labels, or a mentor's boxes."
        return Verdict(headline, {}, notes, advice, command)

    def _tally(self) -> Counter[str]:
        states = self.file.states.values()
        empty = sum(state["status"] == REVIEWED and not state["boxes"] for state in states)
        return Counter(state["status"] for state in states) + Counter(empty=empty)

    def _is_open(self, key: str) -> bool:
        return self.file.states.get(key, {}).get("status") not in (REVIEWED, _SKIPPED)

    def _next(self, number: int) -> int | None:
        """Return the next frame that needs work, going round from the last to the first."""
        others = *range(number + 1, self.pictures), *range(number)
        return next((other for other in others if self._is_open(self.keys[other])), None)

    def _state(self, key: str) -> State:
        """Return a frame's state in today's classes. One that is not begun has the guesses."""
        state = self.file.begun(key)
        boxes, rows = state["boxes"], self.guesses.get(key)
        if state["status"] == "new" and rows is not None:
            corners = clip(rows[CORNERS].to_numpy(), *picture_size(self.file.pool[key]))
            guesses = enumerate(zip(rows["label"], corners, strict=True))
            boxes = [_new_box(f"guess{n}", label, own, "guess") for n, (label, own) in guesses]
            if key in self.steering:
                state = state | {"image": state["image"] | {"dkt_steering": self.steering[key]}}
        names = self.file.spellings(box["label"] for box in boxes)
        return state | {"boxes": [box | {"label": names[box["label"]]} for box in boxes]}


def _by_name(state: State) -> dict[str, State]:
    """Return a frame's boxes by the names that pages know them by."""
    names = (str(box["record"].get("dkt_box") or box["record"]["id"]) for box in state["boxes"])
    return dict(zip(names, state["boxes"], strict=True))


def _new_box(name: str, label: str, corners: Any, decision: str) -> State:
    record = {"iscrowd": 0, "segmentation": [], "dkt_decision": decision, "dkt_box": name}
    return moved({"label": label, "ignore": False, "record": record}, corners)


def _edited(box: State, label: str, corners: list[float]) -> State:
    """Return a box as somebody has let it pass."""
    decision = box["record"].get("dkt_decision")
    if (label, corners) != (box["label"], box["corners"]):
        box = box if corners == box["corners"] else moved(box, corners)
        decision = "drawn" if decision == "drawn" else "corrected"
    elif decision == "guess":
        decision = "accepted"
    return box | {
        "label": label,
        "record": box["record"] | ({"dkt_decision": decision} if decision else {}),
    }
