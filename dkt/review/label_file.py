"""A user's file of labels, which a page changes while other programs may do so too.

Every change replaces the whole file at once, and is first noted in a journal. The journal serves
to undo, and to tell which labels are lost when another program saves an older copy.
"""

import json
import os
import shutil
import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from dkt.core.errors import InputError
from dkt.core.text import fold, tidy
from dkt.io.labels import categories
from dkt.io.output import atomic_write, staged, work_folder, written_files
from dkt.io.paths import FileRef, checksum, is_url, stamp

LONGEST_NAME = 300
_SETTLE_SECONDS = 0.1

State = dict[str, Any]
"""All that a file says of one picture, as JSON. It is replaced, and never changed in place."""


class NotSavedError(InputError):
    """A change is not on disk, and may succeed when it is tried again."""


class LabelFile(ABC):
    """The labels at `path`, as a state for each picture's key.

    Attributes
    ----------
    declared
        Classes that are offered though they may have no label, such as a model's.
    aliases
        The present name of each class that was renamed.
    notices
        What has happened to the file, in sentences for the user.
    missing
        The states that were saved in an earlier review, and that the file has lost since.
    """

    def __init__(self, path: Path, declared: Iterable[str]) -> None:
        self.path, self.declared = path.absolute(), list(declared)
        self.states: dict[str, State] = {}
        self.aliases: dict[str, str] = {}
        self.notices: list[str] = []
        self.missing: dict[str, State | None] = {}
        self._names: list[str] = []
        self._found: list[str] = []  # classes that the file lists
        self._counts: Counter[str] | None = None
        self._journal = work_folder(path) / "review.jsonl"
        self._changes: dict[str, dict[str, Any]] = {}
        self._history: dict[str, list[State | None]] = {}
        self._moved = 0  # pictures whose paths were mended in reading
        if path.is_dir() or (path.exists() and not os.access(path, os.R_OK | os.W_OK)):
            raise InputError(f"{path} is a folder or read-only. Choose another --out.")
        self._stamp = stamp(path)
        self._read()

    @abstractmethod
    def knows(self, key: str) -> bool:
        """Whether a key is that of one of the pool's pictures."""

    @abstractmethod
    def check_name(self, name: str) -> None:
        """Refuse a new class that training would not take for one."""

    @abstractmethod
    def _read(self) -> None:
        """Set the `states` from the file, or else raise and change nothing."""

    @abstractmethod
    def _put(self, key: str, state: State | None) -> None:
        """Set or remove a state, in memory."""

    @abstractmethod
    def _content(self) -> bytes:
        """Return the file as it is to be."""

    @abstractmethod
    def _labels(self) -> Iterable[str]:
        """Yield each label."""

    @abstractmethod
    def _renamed(self, state: State, names: Mapping[str, str]) -> State:
        """Return a state with other `names` for some classes."""

    @property
    def is_blank(self) -> bool:
        """Whether there is no file, or nothing in it."""
        try:
            with self.path.open("rb") as file:
                return not file.read(2**16).strip(b"\xef\xbb\xbf \r\n")
        except FileNotFoundError:
            return True

    @property
    def counts(self) -> Counter[str]:
        """The labels of each class, in an order that holds while classes are added and renamed."""
        if self._counts is None:
            used = Counter(self._labels())
            declared = (self.aliases.get(name, name) for name in (*self.declared, *self._found))
            names = [*self._names, *declared, *used]
            first: dict[int, str] = {}
            self._counts = Counter()
            for code, name in zip(categories(names)[0], names, strict=True):
                self._counts[first.setdefault(code, name)] += used.pop(name, 0)
        return self._counts

    @property
    def revision(self) -> str:
        """What changes whenever the file does."""
        return str(self._stamp)

    def spellings(self, names: Iterable[str]) -> dict[str, str]:
        """Return the class that each name stands for today, or else the name, tidied."""
        given, classes = list(dict.fromkeys(names)), list(self.counts)
        codes = categories([*classes, *given])[0].tolist()
        known = dict(zip(codes, classes, strict=False))
        pairs = zip(given, codes[len(classes) :], strict=True)
        return {name: known.get(code) or self.aliases.get(name, tidy(name)) for name, code in pairs}

    def classes_for(self, names: Iterable[str]) -> dict[str, str]:
        """Return the `spellings` of names that are to be labels."""
        spelt = self.spellings(names)
        for name in set(spelt.values()) - self.counts.keys():
            self._check_new(name)
        return spelt

    def open(self) -> None:
        """Take up the journal. Call this once the file is claimed, and before any change."""
        self.refresh()
        with suppress(FileNotFoundError), self._journal.open("rb") as lines:
            for line in lines:
                with suppress(ValueError):  # cut short by a kill
                    self._remember(json.loads(line))
        if self.is_blank:
            self._names, self.aliases = [], {}
        self._counts, self.missing = None, self._lost()
        for key in self.missing:
            del self._history[key]
        self._save_moves()

    def refresh(self) -> None:
        """Read what another program has saved, and put back the labels that it did not know of."""
        seen = self._stamp
        while seen != (seen := stamp(self.path)):  # until the other program has finished
            time.sleep(_SETTLE_SECONDS)
        if seen == self._stamp:
            return
        if self.is_blank:
            self._write()
            self.notices.append(f"{self.path.name} was removed or emptied, and is written again.")
            return
        try:
            self._read()
        except InputError as error:
            raise NotSavedError(f"Another program has changed the file. {error}") from None
        self._counts, notice = None, f"Another program saved {self.path.name}. Its edits are kept."
        if lost := self._lost():
            self.change(lost)
            notice += f" It lacked your work on {len(lost):,} of the pictures, which is put back."
        else:
            self._stamp = seen
        self.notices.append(notice)
        self._save_moves()

    def change(
        self,
        states: Mapping[str, State | None],
        names: list[str] | None = None,
        renamed: tuple[str, str] | None = None,
    ) -> str:
        """Save some `states`, and the `names` of the classes. Return what `undo` takes."""
        before = {key: self.states.get(key) for key in states}
        old, aliases = list(self.counts), self.aliases
        if renamed:
            was, now = renamed
            self.aliases = {a: now if b == was else b for a, b in aliases.items()} | {was: now}
        self._names, self._counts = old if names is None else names, None
        self.aliases = {a: b for a, b in self.aliases.items() if a not in self._names}
        try:
            for key, state in states.items():
                self._put(key, state)
            pairs = {key: (state, self.states.get(key)) for key, state in before.items()}
            change: dict[str, Any] = {"id": uuid.uuid4().hex, "states": pairs, "renamed": renamed}
            if (list(self.counts), self.aliases) != (old, aliases):
                change["classes"] = (old, aliases), (list(self.counts), self.aliases)
            self._write(change)
        except BaseException:
            for key, state in before.items():
                self._put(key, state)
            self._names, self.aliases, self._counts = old, aliases, None
            raise
        self._remember(change)
        self.missing = {key: state for key, state in self.missing.items() if key not in states}
        return change["id"]

    def undo(self, change: str) -> list[str]:
        """Take back a change, but for what has been changed again. Return the keys of the rest."""
        if (done := self._changes.get(change)) is None:
            raise InputError("That can no longer be undone.")
        states = {k: old for k, (old, new) in done["states"].items() if self.states.get(k) == new}
        if done["states"] and not states:
            raise InputError("That has been changed again since, so it is not undone.")
        names, back = None, None
        if "classes" in done:
            (old, _), (new, _) = done["classes"]
            names = [*old, *(name for name in self.counts if name not in new)]
            if done["renamed"] and done["renamed"][1] not in old:
                back = done["renamed"][1], done["renamed"][0]
        self.change(states, names, back)
        return list(states)

    def add_class(self, name: str) -> str:
        """Offer a class that has no label yet."""
        if self.spellings([name := tidy(name)])[name] in self.counts and name not in self.aliases:
            raise InputError(f"There is a class {name!r} already.")
        self._check_new(name)
        return self.change({}, [*self.counts, name])

    def rename(self, old: str, new: str) -> str:
        """Give a class another name. If that is a class too, the two become one."""
        old, new = self.spellings([old])[old], tidy(new)
        if old not in self.counts:
            raise InputError(f"There is no class {old!r}.")
        if new not in self.aliases and (other := self.spellings([new])[new]) != old:
            new = other
        if new not in self.counts:
            self._check_new(new)
        names = {n: new for n, now in self.spellings([old, *self._labels()]).items() if now == old}
        states = {key: self._renamed(state, names) for key, state in self.states.items()}
        listed = (
            name for name in self.counts if name != old or new not in self.counts.keys() - {old}
        )
        return self.change(
            {key: state for key, state in states.items() if state != self.states[key]},
            [names.get(name, name) for name in listed],
            (old, new),
        )

    def settle_missing(self, put_back: bool) -> str:
        """Put back what is `missing`, or else note that the file is meant to be as it is."""
        return self.change(
            self.missing if put_back else {k: self.states.get(k) for k in self.missing}
        )

    def _check_new(self, name: str) -> None:
        if not 0 < len(name) <= LONGEST_NAME:
            raise InputError(f"Give the class a name of 1 to {LONGEST_NAME} characters.")
        self.check_name(name)

    def _remember(self, change: dict[str, Any]) -> None:
        self._changes[change["id"]] = change
        for key, (before, after) in change["states"].items():
            self._history.setdefault(key, []).extend([before, after])
        if "classes" in change:
            self._names, self.aliases = change["classes"][1]

    def _lost(self) -> dict[str, State | None]:
        """Return the last state of each picture that has fallen back to an earlier one.

        Any other difference is somebody's edit, which stands.
        """
        lost = {}
        for key, past in list(self._history.items()):
            if (state := self.states.get(key)) not in past:
                del self._history[key]
            elif state != past[-1] and (state or self.knows(key)):
                lost[key] = past[-1]
        return lost

    def _save_moves(self) -> None:
        if self._moved:
            with suppress(OSError):  # `_write` explains a full disk
                write_durably(self._journal.with_name(self.path.name), self.path.read_bytes())
            self._write()
            self.notices.append(f"{self._moved:,} of the pictures moved. Their paths are mended.")
            self._moved = 0

    def _write(self, change: dict[str, Any] | None = None) -> None:
        try:
            self._journal.parent.mkdir(parents=True, exist_ok=True)
            with self._journal.open("ab", buffering=0) as journal:
                size = journal.tell()
                try:
                    line = memoryview(f"\n{json.dumps(change)}".encode() if change else b"")
                    while line:
                        line = line[journal.write(line) :]
                    os.fsync(journal.fileno())
                    write_durably(self.path, self._content())
                except OSError:
                    journal.truncate(size)
                    raise
        except OSError as error:
            raise not_saved(self.path, error) from None
        self._stamp = stamp(self.path)


def mark_as_users(path: Path) -> None:
    """Record that dkt has no output at `path`, so that no other command replaces the labels.

    A file with a work folder and no record would pass for an output of dkt 0.1.
    """
    if not written_files(path.resolve()):
        with staged(path, overwrite=True):
            pass


def write_durably(path: Path, content: bytes) -> None:
    """Replace a file, so that a kill or a power cut leaves either the old one or the new."""
    path = path.resolve()
    with atomic_write(path) as draft, draft.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
        with suppress(OSError):
            shutil.copymode(path, draft)
    with suppress(OSError):  # not every file system syncs folders
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def not_saved(path: Path, error: OSError) -> NotSavedError:
    """Return what to raise when the system refuses a write."""
    return NotSavedError(
        f"{path} cannot be written: {error.strerror}. Free some space, or close the program that "
        "holds the file. All that was saved before is safe."
    )


def is_same_place(path: str, file: str) -> bool:
    """Whether a path that leads nowhere has the folder's name of its namesake, or no folder."""
    return "/" not in path or fold(Path(path).parent.name) == fold(Path(file).parent.name)


def mark_of(file: FileRef) -> str:
    """Return what tells a photo from its namesakes once it has moved; nothing for a remote one."""
    with suppress(OSError):
        if isinstance(file, str) and not is_url(file):
            return f"crc{checksum(Path(file)):08x}"  # a spreadsheet takes 12e3 for a number
    return ""
