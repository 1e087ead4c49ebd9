"""The sources of boxes: opening what the user names, and giving each class one."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from dkt.core.errors import InputError
from dkt.core.text import choices, fold, some
from dkt.detect.folders import is_detector
from dkt.detect.mentors.base import BoxSource, Prompts
from dkt.detect.mentors.detectors import sources_of
from dkt.detect.mentors.network import NetworkMentor, PromptedMentor
from dkt.detect.mentors.python import Mentor, from_callable, from_module
from dkt.detect.mentors.release5 import read_release5
from dkt.detect.mentors.stored import StoredBoxes, read_boxes
from dkt.detect.model import Detector, load_detector
from dkt.detect.steering import without_blind
from dkt.io.annotations.box_set import BoxSet
from dkt.io.paths import absolute, is_url
from dkt.networks.specs import find_spec

MentorLike = str | os.PathLike[str] | Detector | BoxSet | Mentor
Mentors = MentorLike | Sequence[MentorLike] | Mapping[str, MentorLike]

_PUBLISHED_NAMES = {"inriaperson": "person"}


def open_mentor(
    mentor: MentorLike,
    renames: Mapping[str, str],
    *,
    prompts: Prompts | None = None,
    **reading: Any,
) -> list[BoxSource]:
    """Open anything that ``--mentor`` takes. `reading` goes to `read_boxes`, for detections.

    A text-prompted mentor gets the classes of `prompts`, and seeks those without a text by name.
    """
    sources = _open_renamed(mentor, renames, reading)
    if isinstance(first := sources[0], PromptedMentor):
        return [first.prompted(_by_class(prompts, None))]
    if described := [name for name, texts in (prompts or {}).items() if texts]:
        raise _takes_no_text(described[0], first.name)
    return sources


def assign_mentors(
    mentors: Mentors,
    classes: Sequence[str],
    renames: Mapping[str, str],
    *,
    prompts: Prompts | None = None,
    **reading: Any,
) -> list[BoxSource]:
    """Give each class the mentor named for it, or else the first that knows it, or else none."""
    free = {fold(name): name for name in classes}
    texts = _by_class(prompts, classes)
    opened: dict[object, list[BoxSource]] = {}
    sources = []
    for given, mentor in sorted(pairs_of(mentors), key=lambda pair: pair[0] is None):
        if given is not None and fold(given) not in free:
            raise InputError(
                f"--mentor {given}=...: {given!r} has a mentor already, or is not among the "
                f"classes: {choices(given, classes)}."
            )
        key = os.fspath(mentor) if isinstance(mentor, str | os.PathLike) else id(mentor)
        opened[key] = opened.get(key) or _open_renamed(mentor, renames, reading)
        wanted = list(free.values()) if given is None else [free[fold(given)]]
        for source in _serving(opened[key], wanted, named=given is not None):
            sources.append(source)
            free = {key: name for key, name in free.items() if name not in (source.classes or ())}
    return _prompted(sources, texts)


def check_taught(sources: Sequence[BoxSource], classes: Sequence[str]) -> None:
    """Refuse classes that none of `sources` finds."""
    taught = {name for source in sources for name in source.classes or ()}
    if lacking := [name for name in classes if name not in taught]:
        raise _lacks(sources, lacking)


def pairs_of(mentors: Mentors) -> list[tuple[str | None, MentorLike]]:
    """Return each mentor with the class that it is named for, if any."""
    if isinstance(mentors, Mapping):
        return list(mentors.items())
    listed = [mentors] if isinstance(mentors, str) or not isinstance(mentors, Sequence) else mentors
    pairs: list[tuple[str | None, MentorLike]] = []
    for mentor in listed:
        name, equals, rest = mentor.partition("=") if isinstance(mentor, str) else ("", "", "")
        if equals and not is_url(name) and not Path(name + equals + rest).exists():
            pairs.append((name, os.path.expanduser(rest)))  # noqa: PTH111 - Path would bend URLs
        else:
            pairs.append((None, mentor))
    return pairs


def _open_renamed(
    mentor: MentorLike, renames: Mapping[str, str], reading: Mapping[str, Any]
) -> list[BoxSource]:
    folded = _PUBLISHED_NAMES | {fold(theirs): ours for theirs, ours in renames.items()}
    return [replace(source, renames=folded) for source in _open(mentor, folded, reading)]


def _open(
    mentor: MentorLike, renames: Mapping[str, str], reading: Mapping[str, Any]
) -> Sequence[BoxSource]:
    """The one place that tells the kinds of mentor apart."""
    match mentor:
        case BoxSet():
            return [StoredBoxes(name=repr(mentor), found=mentor)]
        case Detector():
            return sources_of(mentor, renames, name=repr(mentor))
        case str() | os.PathLike():
            name, path = os.fspath(mentor), Path(mentor)
        case _:
            return [from_callable(mentor)]
    if not path.exists() and (spec := find_spec(name, "boxes")):
        return [NetworkMentor.of(name, spec)]
    if not (path.exists() or is_url(name)):
        if re.fullmatch(r".+:\w+", name):
            return [from_module(name)]
        raise InputError(
            f"{name} does not exist. Give a dkt detector, a voc-release5 .mat file, a file of "
            "detections, detr, owlvit, hf:NAME or module:function."
        )
    if path.suffix.lower() == ".mat":
        return sources_of(read_release5(path), renames, name=name, address=absolute(name))
    if is_detector(path):
        return sources_of(load_detector(path), renames, name=name, address=absolute(name))
    found = read_boxes(name, need_images=False, **reading)
    return [StoredBoxes(name=name, found=without_blind(found))]


def _serving(opened: Sequence[BoxSource], wanted: Sequence[str], *, named: bool) -> list[BoxSource]:
    """Return those of one mentor's sources that know a `wanted` class. There has to be one.

    A mentor of one class serves the class that it is `named` for, whatever it calls its own.
    """
    labels = [label for source in opened for label in source.labels or ()]
    if named and len(labels) == 1:
        opened = [replace(opened[0], renames={fold(labels[0]): wanted[0]})]
    sources = []
    for source in opened:
        if (serving := source.for_classes(wanted)).classes:
            sources.append(serving)
            wanted = [name for name in wanted if name not in serving.classes]
    if not wanted and not sources:
        raise InputError(f"Every class has a mentor before {opened[0].name}. Leave it out.")
    if not sources:
        raise _lacks(opened, wanted)
    return sources


def _by_class(prompts: Prompts | None, classes: Sequence[str] | None) -> dict[str, list[str]]:
    """Return the prompts under the spelling of `classes`, or else under their own first."""
    names = {fold(name): name for name in classes or ()}
    texts: dict[str, list[str]] = defaultdict(list)
    for name, given in (prompts or {}).items():
        if classes is not None and fold(name) not in names:
            raise InputError(
                f"--prompt {name}=...: {name!r} is not among the classes: "
                f"{choices(name, classes)}. Add it with --class, or correct the name."
            )
        texts[names.setdefault(fold(name), name)] += [given] if isinstance(given, str) else given
    return dict(texts)


def _prompted(sources: Sequence[BoxSource], prompts: Prompts) -> list[BoxSource]:
    """Give each text-prompted network the prompts of all its classes, so that one pass serves."""
    owners = {name: source for source in sources for name in source.classes or ()}
    for name in prompts:
        if not isinstance(owner := owners.get(name), PromptedMentor):
            raise _takes_no_text(name, owner.name if owner else "its mentor")
    merged: dict[object, BoxSource] = {}
    for source in sources:
        if not isinstance(source, PromptedMentor):
            merged[source] = source
        elif source.address not in merged:
            own = {c: prompts.get(c, ()) for c, s in owners.items() if s.address == source.address}
            merged[source.address] = replace(source.prompted(own), classes=tuple(own))
    return list(merged.values())


def _takes_no_text(name: str, mentor: str) -> InputError:
    return InputError(
        f"--prompt {name}=...: {mentor} takes no text. Use owlvit, which does "
        f"(--mentor {name}=owlvit), or leave the prompt out."
    )


def _lacks(sources: Sequence[BoxSource], classes: Sequence[str]) -> InputError:
    names = dict.fromkeys(source.name for source in sources)
    labels = {label for source in sources for label in source.labels or ()}
    return InputError(
        f"{some(names)} cannot find {some(classes)}. Use owlvit, which finds what you name "
        "(--mentor owlvit), or map a known name to yours with --rename THEIRS=YOURS. "
        f"Known: {choices(classes[0], labels)}."
    )
