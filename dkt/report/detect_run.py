"""What a detection run has stored, in the forms that its verdict and its report need."""

import json
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from dkt.core.metrics import FALSE, TRUE, match, outcomes
from dkt.core.text import hide_secrets
from dkt.io.annotations.box_set import BoxSet
from dkt.report.detect_scores import ALL_CLASSES, APPRENTICE, Bootstrap, Score, score_table
from dkt.report.runs import Run, has_table, run_table
from dkt.store.detections import read_detections
from dkt.store.runs import read_record

_COMMAND = "command.json"
_AGAINST_LABELS = {"right": "right", "false": "false alarm", "missed": "missed"}
_AGAINST_MENTOR = {"right": "both", "false": "apprentice only", "missed": "mentor only"}


def record_command(draft: Path, out: Path, arguments: Sequence[str]) -> None:
    """Note where a run will lie, and the `arguments` of the command that made it, if one did."""
    text = json.dumps({"out": str(out), "arguments": list(map(hide_secrets, arguments))}, indent=2)
    (draft / _COMMAND).write_text(text + "\n", encoding="utf-8")


class DetectRun:
    """A run's tables and stores, each read once however many classes ask for it."""

    def __init__(self, run: Run) -> None:
        self.folder = Path(run)
        self.table = cache(lambda name: run_table(run, name))
        self.store, self._rows = cache(self._store), cache(self._rows_by_class)
        self.classes: list[str] = self.table("summary")["class"].tolist()
        self.labelled = "ap50" in set(self.table("results")["metric"])
        """Whether the truth is labels, and not the mentor's boxes."""
        self.words = (_AGAINST_LABELS if self.labelled else _AGAINST_MENTOR) | {"mined": "mined"}
        """What each ``outcome`` of a box means in this run."""
        self.settings = read_record(self.folder)["settings"]
        file = self.folder / _COMMAND
        command = json.loads(file.read_bytes()) if file.exists() else {}
        self.home = Path(command.get("out", run))
        self.arguments: list[str] = command.get("arguments", [])

    @cached_property
    def scores(self) -> pd.DataFrame:
        """The `score_table`, which for a run of dkt 0.1 comes from its stores."""
        if has_table(self.folder, "scores"):
            return self.table("scores")
        methods = self.table("results")["method"].unique()
        bootstrap = Bootstrap(self.store("truth"))

        def score(method: str, label: str) -> Score:
            found, truth = (self.boxes(name, label) for name in (method, "truth"))
            return bootstrap.score(found, truth, self.store(method).thresholds[label])

        scores = {
            c: {(m, "default"): score(m, c) for m in methods if c in self.store(m).thresholds}
            for c in self.classes
        }
        return score_table(scores, APPRENTICE)

    @cached_property
    def apprentice(self) -> pd.DataFrame:
        """The default model's `scores` by class, the weakest first, and `ALL_CLASSES` last."""
        rows = self.scores.query("method == 'apprentice' and variant == 'default'")
        rows = rows.set_index("class").sort_values("ap", kind="stable")
        return rows.loc[[*rows.index.drop(ALL_CLASSES), ALL_CLASSES]]

    def boxes(self, name: str, label: str) -> pd.DataFrame:
        """Return a class's rows of the boxes of a `store`."""
        return self.store(name).boxes.iloc[self._rows(name).get(label, [])]

    def mined(self, label: str) -> pd.DataFrame:
        """Return the added boxes, surest first."""
        order = {"ascending": False, "na_position": "first", "kind": "stable"}
        return self.boxes("added", label).sort_values("score", **order).reset_index(drop=True)

    def judged(self, method: str, label: str) -> pd.DataFrame:
        """Return a model's boxes from its threshold up and those it missed, with an ``outcome``."""
        found, truth = self.boxes(method, label), self.boxes("truth", label)
        found = found[~(found["score"] < self.store(method).thresholds[label])]
        matches = match(found, truth)
        verdicts, missed = outcomes(matches), ~truth["ignore"].to_numpy()
        missed[matches.nearest[verdicts == TRUE]] = False
        parts = {
            "right": found.iloc[matches.rows[verdicts == TRUE]],
            "false": found.iloc[matches.rows[verdicts == FALSE]],
            "missed": truth[missed],
        }
        return pd.concat([b.assign(outcome=name) for name, b in parts.items()], ignore_index=True)

    def _store(self, name: str) -> BoxSet:
        """Read ``detections/NAME.zarr``. The models' boxes come on the pictures of the truth."""
        if not (path := self.folder / "detections" / f"{name}.zarr").exists():
            return BoxSet([], pd.DataFrame())
        found = read_detections(path)
        return found if name in ("added", "truth") else found.on(self.store("truth").pictures)

    def _rows_by_class(self, name: str) -> dict[str, np.ndarray]:
        return self.store(name).boxes.groupby("label").indices
