"""The one next command that would help a classifier's user most."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from dkt.classify.encoders.sets import AnySet
from dkt.classify.extend import Export
from dkt.classify.model import Classifier
from dkt.core.errors import InputError
from dkt.io.image_sets import ImageSet
from dkt.report.verdict import Word, free

Typed = Mapping[str, Sequence[Word]]
"""The words of a command, under each parameter's name. Its paths are absolute."""

GOOD_ENOUGH = 95  # percent right, at the low end of the interval
_SET = "source", "labels", "split"
_OF_FEATURES = "kind", "encoder", "image_size", "bits"
_OF_TESTS = "test", "test_labels", "test_label_column", "test_split"


def are_photos(sets: Mapping[str, AnySet]) -> dict[str, bool]:
    """Return which of some sets are photos, and not features."""
    return {role: isinstance(found, ImageSet) for role, found in sets.items()}


class Advice(NamedTuple):
    """A sentence, and the command that does what it says."""

    words: str
    command: Sequence[Word]


@dataclass(frozen=True)
class Options:
    """What could follow the `typed` command, which wrote `out`, for the `model` at `path`.

    `photos` says by role which of its sets were photos. Each method gives None where its command
    could not run, and no output replaces anything.
    """

    model: Classifier
    path: Path
    typed: Typed
    out: Path
    photos: Mapping[str, bool] = field(default_factory=dict)

    def pretrained(self, command: str) -> Advice | None:
        """Do the same on a network's features, if the photos had SIFT's."""
        if not (self.uses_sift and all(self.photos.values()) and self.typed):
            return None
        words = [command, *self._again(_OF_FEATURES), "--encoder", "dinov2"]
        return self._advice(
            "A pretrained network usually does far better on few labels. It needs the hf extra.",
            words,
            f"{self.out.name}-dinov2",
        )

    def review(self, name: str, words: str) -> Advice | None:
        """Label more of the set that was typed as `name`. A table of labels is continued."""
        narrowed = {"labels", "split", "label_column"}.intersection(self.typed)
        if not self.photos.get(name) or name not in self.typed or self.model.multi_label:
            return None
        if name == "source" and narrowed:
            return None
        command = ["review", self.typed[name][-1], "--model", self.path]
        table = self.typed.get("source", [""])[0] if name == "pool" and not narrowed else ""
        if isinstance(table, Path) and table.suffix.lower() == ".csv":
            return Advice(words, ["dkt", "classify", *command, "--out", table])
        return self._advice(
            words, [*command, "--labelled", table] if table else command, "labels.csv"
        )

    def predict(self, words: str, *more: Word, store: Word | None = None) -> Advice:
        """Answer for a `store`, or else for the set that was typed."""
        given = [store] if store else [word for name in _SET for word in self.typed.get(name, ())]
        return self._advice(words, ["predict", self.path, *given, *more], "answers.csv")

    def train(self) -> Advice | None:
        """Train on every label, after a run that held some out."""
        if not self.typed or "test" in self.typed:
            return None
        words = "This model never saw the photos that it was tested on. Train on every label."
        return self._advice(words, ["train", *self._again((*_OF_TESTS, "withhold"))], "model")

    def run(self) -> Advice:
        """Study what was trained."""
        words = "See its mistakes in a report, on a fifth of the photos that is held out."
        return self._advice(words, ["run", *self._again()], "run")

    def export(self) -> Advice | None:
        """Write ONNX."""
        words = "Put it to use, as one file that needs only onnxruntime."
        advice = self._advice(words, ["export", self.path], "model.onnx")
        try:
            Export(self.model, advice.command[-1], overwrite=False)
        except InputError:
            return None
        return advice

    @property
    def uses_sift(self) -> bool:
        """Whether the model is on the papers' features."""
        return bool(self.model.encoder and self.model.encoder.tag == "codebook")

    def _again(self, without: Collection[str] = ()) -> list[Word]:
        return [word for name, words in self.typed.items() if name not in without for word in words]

    def _advice(self, words: str, command: Sequence[Word], name: str) -> Advice:
        """Give a command the first name like `name` that is free beside `out`."""
        out = free(self.out.absolute().with_name(name))
        return Advice(words, ["dkt", "classify", *command, "--out", out])
