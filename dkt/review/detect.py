"""The review of a pool's frames: which are lined up, and what an edit of their boxes means."""

import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dkt.core.boxes import CORNERS, clip
from dkt.core.errors import InputError, counting_left_out
from dkt.core.keys import fingerprint
from dkt.detect.mentors import MentorLike
from dkt.detect.mentors.stored import Boxes, read_boxes
from dkt.detect.options import Names, Texts, one_or_more
from dkt.detect.pool import Pool
from dkt.detect.suggest import Ranking
from dkt.io.annotations.box_set import BoxSet
from dkt.io.output import work_folder
from dkt.io.paths import Location
from dkt.io.pictures import EVERY_FRAME, picture_size
from dkt.report.verdict import Verdict, Word
from dkt.review.coco import REVIEWED, CocoFile, moved, pixels_of, rounded
from dkt.review.label_file import State
from dkt.review.server import ReviewPage, close_page
from dkt.review.session import Reply, Session
from dkt.runtime.plan import Plan, run_step
from dkt.runtime.workers import Resources

_SKIPPED = "skipped"


@counting_left_out()
def review_boxes(
    pool: Location | Sequence[Location],
    out: str | os.PathLike[str],
    *,
    classes: Names,
    model: MentorLike | None = None,
    count: int = 100,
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
        How many new frames to line up.
    port
        By default a free one.

    The other options are those of `suggest_boxes`.
    """
    close_page(Path(out))
    narrowing: dict[str, Any] = {"frames": pool_frames, "split": pool_split}
    narrowing |= {"queries": queries, "uploaded_after": uploaded_after}
    choice = {
        "classes": classes,
        "model": model,
        "prompts": prompts,
        "rename": rename,
        "seed": seed,
    }
    step = ReviewFrames(pool, out, count, narrowing, labelled=labelled, **choice)
    return ReviewPage(run_step(step), port)


class ReviewFrames:
    """The step behind `review_boxes`, which chooses the frames and guesses their boxes."""

    def __init__(
        self,
        pool: Location | Sequence[Location],
        out: Location,
        count: int,
        narrowing: Mapping[str, Any],
        *,
        labelled: Boxes | Sequence[Boxes] = (),
        **ranking: Any,
    ) -> None:
        self.out, work = Path(out), work_folder(Path(out))
        self.pool = Pool(pool, work / "downloads", **narrowing)
        done = [p for each in one_or_more(labelled) for p in read_boxes(each).pictures]
        self.ranking = Ranking(self.pool, count, work, labelled=done, **ranking)
        self.file = CocoFile(self.out, self.pool.present(), self.ranking.classes)
        if not (self.file.counts or self.ranking.finder):
            raise InputError("--class all takes its classes from a --model. Name them.")

    def plan(self, available: Resources) -> list[Plan]:
        """Return what the choice needs."""
        return self.ranking.plan(available)

    def run(self) -> "FrameSession":
        """Return the session that a page is served from."""
        pictures, ranking = self.pool.fetch(), self.ranking
        file = CocoFile(self.out, pictures, ranking.classes) if self.pool.links else self.file
        seen = [p for p in pictures if p not in file.keys or file.keys[p] in file.states]
        ranking.labelled = [*ranking.labelled, *seen]
        try:
            guesses = ranking.run().guesses
        except InputError as error:
            if not any(map(file.knows, file.states)):
                raise
            file.notices.append(f"No new frame is lined up. {error}")
            return FrameSession(self, file, None)
        if not ranking.classes:
            file.declared += guesses.listed_classes
        return FrameSession(self, file, guesses)


class FrameSession(Session):
    """Boxing frames. Their `keys` are those of the file's frames in the pool, and then the new.

    Each box has a ``decision``: it is a guess, or was accepted, corrected or drawn.
    """

    job = "detect"
    actions = (*Session.actions, "frame", "edit")
    file: CocoFile

    def __init__(self, step: ReviewFrames, file: CocoFile, guesses: BoxSet | None) -> None:
        self.step, self.file = step, file
        self.guesses = {file.keys[p]: rows for p, rows in (guesses.by_picture() if guesses else ())}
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

        With the `status` "reviewed" its guesses are accepted, and it is labelled. That waits if the
        page's `version` is old, for then nobody has seen all its boxes together.
        """
        seen = self.frame(self.checked(number))["frame"]
        key, clashes = self.keys[number], version != seen["version"]
        if status == _SKIPPED and (seen["status"] == REVIEWED or "fault" in seen):
            return {"frame": seen}
        state, size = self._state(key), (seen["width"], seen["height"])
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
        return (
            self.frame(self.keys.index(keys[0])) if len(keys) == 1 and keys[0] in self.keys else {}
        )

    def progress(self) -> Reply:
        line = (
            f"{self._tally()['reviewed']:,} reviewed, {sum(map(self._is_open, self.keys)):,} to go"
        )
        return {"progress": line, "frames": self.pictures}

    def verdict(self) -> Verdict:
        tally, counts, out = self._tally(), +self.file.counts, self.step.out
        headline = (
            f"Reviewed frames in {out}: {tally[REVIEWED]:,}, {tally['empty']:,} of them empty."
        )
        headline += f" Boxes: {counts.total():,}."
        notes = [f"Begun but not confirmed, and so no labels yet: {tally['begun']:,}."] * bool(
            tally["begun"]
        )
        if not counts:
            return Verdict(headline, {}, notes, "Confirm frames with boxes, and then train.")
        classes = [word for name in counts for word in ("--class", name)]
        command: list[Word] = [
            "dkt",
            "detect",
            "train",
            "--labelled",
            out,
            *classes,
            "--out",
            "model",
        ]
        return Verdict(headline, {}, notes, "Train a detector on them.", command)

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
