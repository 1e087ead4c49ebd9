"""What users choose about a classifier, and the lists of classes that they give."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain
from numbers import Number
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dkt.classify.knowledge.senses import match_names
from dkt.classify.svm.columns import PAPER, Training
from dkt.core.errors import InputError
from dkt.core.text import choices, fold, some
from dkt.io.tables import read_names, read_rows, read_table

if TYPE_CHECKING:
    from dkt.classify.knowledge.sources import Knowledge

Names = Sequence[str] | str | PathLike[str]  # a list, or a file that holds one
_DESCRIBED = {
    "name": ("class", "label", "class name", "species"),
    "description": ("description", "descriptions", "prompt", "text"),
}


@dataclass(frozen=True, kw_only=True)
class ClassifyOptions:
    """How a classifier is made. `train_classifier` describes the fields."""

    knowledge: "Knowledge | None" = None
    training: Training | None = None
    preset: str = "default"
    transfer: bool | None = None
    kind: str | None = None
    encoder: str | None = None
    image_size: int | None = None
    bits: int | None = None
    mentor: str | None = None
    mentor_images: int | None = None
    seed: int | None = None
    overwrite: bool = False

    def __post_init__(self) -> None:
        if self.preset not in ("default", "paper"):
            raise InputError(f"There is no preset {self.preset!r}. Omit --preset, or give paper.")
        if self.mentor_images is not None and not (self.mentor and self.mentor_images > 0):
            raise InputError("--mentor-images is a number of photos, 1 or more, for a --mentor.")

    def for_unseen(self, unseen: Sequence[str]) -> "ClassifyOptions":
        """Settle `transfer`: unless it is given, knowledge and `unseen` classes ask for it."""
        needed = bool(unseen and not self.mentor)
        if self.transfer is None:
            return replace(self, transfer=bool(needed or self.knowledge or self.paper))
        if needed and not self.transfer:
            raise InputError("--no-transfer cannot recognise withheld or new classes. Omit one.")
        return self

    @property
    def insists_on_svms(self) -> bool:
        """Whether a setting of the SVMs is given, which asks for them as they are."""
        return self.settings != Training(seed=self.settings.seed)

    @property
    def paper(self) -> bool:
        """Whether the paper settles what is left open."""
        return self.preset == "paper"

    @property
    def settings(self) -> Training:
        """The preset's settings, under those of `training`. Their seed fixes every choice."""
        given: list[tuple[str, Any]] = [*asdict(self.training or Training()).items()]
        given.append(("seed", self.seed))
        base = PAPER if self.paper else Training()
        return replace(base, **{name: value for name, value in given if value is not None})


def holds_examples(names: object) -> bool:
    """Whether new classes come as photos: in a folder, or in a mapping from their names."""
    return isinstance(names, Mapping) or (
        isinstance(names, str | PathLike) and Path(names).is_dir()
    )


def describe_classes(names: Names | Mapping[str, str] | None) -> dict[str, str]:
    """Return the new classes, each with its description, which is blank unless one is given."""
    if names is None:
        return {}
    if isinstance(names, Mapping) and all(isinstance(text, str) for text in names.values()):
        return {str(name): text for name, text in names.items()}
    described = dict.fromkeys(list_names(names, "--new-classes"), "")  # type: ignore[arg-type]
    if not isinstance(names, str | PathLike):
        return described
    top = (row for row in read_rows(names)[:5] if sum(map(bool, row)) > 1)
    if set(map(fold, chain(*top))).intersection(_DESCRIBED["description"]):
        table = read_table(names, _DESCRIBED, what="descriptions")
        return {name: text for name, text in table[list(_DESCRIBED)].to_numpy() if name}
    return described


def list_names(names: Names, option: str) -> list[str]:
    """Return the distinct names of a list, or of a file that holds one."""
    listed = read_names(Path(names)) if isinstance(names, str | PathLike) else list(names)
    is_table = isinstance(names, Mapping) or getattr(names, "ndim", 1) > 1
    if is_table or not all(isinstance(name, str | Number) for name in listed):
        raise InputError(
            f"{option} takes a list of names, and no table or pairs. A class's photos go in a "
            "folder of its name, and what is known of it in the knowledge."
        )
    if not listed:
        raise InputError(f"{option} names no class. List one a line.")
    return list(dict.fromkeys(map(str, listed)))


def find_classes(names: Names, classes: Sequence[str], option: str, hint: str = "") -> list[str]:
    """Return, sorted, the `classes` that `names` spell, or refuse a name that spells none."""
    listed = list_names(names, option)
    found = match_names(listed, classes, "The set of classes")
    if missing := [name for name in listed if name not in found]:
        raise InputError(
            f"{option} names {some(missing)}, but there is no such class. "
            f"The classes are: {choices(missing[0], classes)}.{hint}"
        )
    return sorted(set(found.values()))
