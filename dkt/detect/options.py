"""The options of `dkt detect`, each checked once."""

import math
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from numbers import Integral
from typing import Any, Literal, Self, get_args

from dkt.core.errors import InputError
from dkt.core.text import choices, fold
from dkt.detect.kinds import KINDS, NO_LIMIT, Family
from dkt.detect.splits import Groups, read_groups
from dkt.io.annotations.box_set import BoxSet
from dkt.io.paths import Location

Preset = Literal["default", "paper"]
Names = str | Sequence[str]
Texts = Mapping[str, str | Sequence[str]]
"""One prompt, or several, for each class."""
MentorImages = int | Literal["all"] | None


@dataclass(frozen=True)
class Scan:
    """The object heights in pixels that dkt's own detectors look for, and whether in fast mode."""

    min_size: float | None = None
    max_size: float | None = None
    fast: bool = False

    def __post_init__(self) -> None:
        sizes = [size for size in (self.min_size, self.max_size) if size is not None]
        if sizes != sorted(sizes) or not all(0 < size < math.inf for size in sizes):
            raise InputError(
                "--min-size and --max-size are heights in pixels, above 0 and in rising order, "
                f"but are {self.min_size} and {self.max_size}."
            )


@dataclass(frozen=True, kw_only=True)
class DetectOptions:
    """How detectors are taught. `run_detect_study` describes each option."""

    kinds: tuple[str, ...] = ("template",)
    rename: Mapping[str, str] = field(default_factory=dict)
    prompts: Texts = field(default_factory=dict)
    mentor_images: MentorImages = None
    groups: Location | None = None
    threshold: float | None = None
    max_added: int = 5000
    min_size: float | None = None
    max_size: float | None = None
    curve_points: int = 2
    self_training: bool = True
    preset: Preset = "default"
    backbone: str | None = None
    epochs: int | None = None
    seed: int = 0

    @classmethod
    def of(cls, kind: Names, **given: Any) -> Self:
        """Return them with the first kind's defaults for those that are None."""
        kinds = tuple(dict.fromkeys(one_or_more(kind)))
        defaults = KINDS[kinds[0]].defaults if kinds and kinds[0] in KINDS else {}
        return cls(kinds=kinds, **{**defaults, **{k: v for k, v in given.items() if v is not None}})

    def __post_init__(self) -> None:
        for kind in self.kinds or [""]:
            check_choice("--kind", kind, KINDS)
        check_choice("--preset", self.preset, get_args(Preset))
        check_threshold(self.threshold)
        check_mentor_images(self.mentor_images)
        taken = {name for kind in self.kinds for name in KINDS[kind].options}
        for name in "backbone", "epochs":
            if (value := getattr(self, name)) is not None and name not in taken:
                raise InputError(f"--{name} {value} is for a network. Add --kind neural.")
        for name, least in {"max_added": 1, "curve_points": 0, "epochs": 1, "seed": 0}.items():
            if (value := getattr(self, name)) is not None and value < least:
                raise InputError(f"--{name.replace('_', '-')} is {value}. Make it {least} or more.")
        _ = self.scan, self.grouping

    @property
    def family(self) -> Family:
        """That of the first kind, which decides how boxes are chosen."""
        return KINDS[self.kinds[0]]

    @property
    def paper(self) -> bool:
        """Whether to scan the pool exactly, keep repeats, and take no negatives from the pool."""
        return self.preset == "paper"

    @property
    def scan(self) -> Scan:
        """How test pictures are scanned."""
        return Scan(self.min_size, self.max_size)

    @property
    def mining_scan(self) -> Scan:
        """How mentors scan the pool, and the labelled set on which their threshold is chosen."""
        return Scan(self.min_size, self.max_size, fast=not self.paper)

    @cached_property
    def grouping(self) -> Groups:
        """The table at `groups`."""
        return read_groups(self.groups) if self.groups else {}

    @property
    def settings(self) -> dict[str, Any]:
        """The options as a run records them."""
        values = {each.name.replace("_", " "): getattr(self, each.name) for each in fields(self)}
        return values | {
            "threshold": "auto" if self.threshold is None else self.threshold,
            "max added": "all" if self.max_added == NO_LIMIT else self.max_added,
        }


def resolve_classes(classes: Names, sets: Sequence[BoxSet]) -> list[str]:
    """Return the classes asked for, which must have boxes in `sets`, or ``"all"`` that do."""
    real = [boxes.where(~boxes.boxes["ignore"]) for boxes in sets]
    names = listed(classes)
    if names == ["all"]:
        return listed(sorted({label for boxes in real for label in boxes.classes}))
    real = [boxes.for_classes(names) for boxes in real]
    known = {label for boxes in real for label in boxes.classes}
    for name in names:
        if fold(name) not in map(fold, known):
            raise InputError(
                f"There is no box of class {name!r}. The classes are: {choices(name, known)}."
            )
    return names


def listed(classes: Names) -> list[str]:
    """Return class names as a list without repeats."""
    names = [classes] if isinstance(classes, str) else classes
    if not names:
        raise InputError("There is no class to work on. Give labels with boxes, and --class.")
    return list({fold(name): name for name in names}.values())


def one_or_more(given: Any) -> list[Any]:
    """Return a list of names, paths or box sets, of which a single one may be given bare."""
    return [given] if isinstance(given, str | os.PathLike | BoxSet) else list(given)


def check_choice(option: str, value: str, allowed: Collection[str]) -> None:
    """Refuse a value that an option does not take."""
    if value not in allowed:
        raise InputError(f"{option} is {value!r}. Choose from {', '.join(allowed)}.")


def check_threshold(threshold: float | None) -> None:
    """Refuse a threshold that no score can be compared with."""
    if threshold is not None and math.isnan(threshold):
        raise InputError("--threshold is not a number. Give a score.")


def check_mentor_images(count: object) -> None:
    """Refuse a budget that is no number of pictures."""
    if count not in (None, "all") and not (isinstance(count, Integral) and int(count) > 0):
        raise InputError(f"--mentor-images is {count!r}. Give a number from 1 up, or all.")


def each_listed(prompts: Texts | None) -> dict[str, list[str]]:
    """Return each class's prompts as a list."""
    if not isinstance(prompts or {}, Mapping):
        raise InputError(f"prompts is {prompts!r}. Name each one's class: {{'fox': 'a red fox'}}.")
    return {name: one_or_more(texts) for name, texts in (prompts or {}).items()}
