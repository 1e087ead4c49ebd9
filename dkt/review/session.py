"""What the reviews of both jobs do alike: classes, undoing, and the summary beside the pictures."""

import logging
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np

from dkt.core.errors import InputError
from dkt.report.verdict import Verdict
from dkt.review.label_file import LabelFile

logger = logging.getLogger(__name__)

Reply = dict[str, Any]


class Session(ABC):
    """A pool and its `file` of labels. A page calls its `actions`, one at a time.

    Attributes
    ----------
    pictures
        How many a page may ask for, by their numbers from 0.
    """

    job: ClassVar[str]
    actions: ClassVar[tuple[str, ...]] = ("look", "undo", "add_class", "rename", "settle_missing")
    file: LabelFile
    pictures: int
    _told = 0

    @abstractmethod
    def pixels(self, number: int, side: int) -> np.ndarray:
        """Return a picture as a model gets it, though perhaps shrunk towards `side` pixels."""

    @abstractmethod
    def progress(self) -> Reply:
        """Return the ``progress`` of the work in a line, and whatever else the page shows."""

    @abstractmethod
    def shown(self, keys: list[str]) -> Reply:
        """Return what the page needs to show the pictures that have changed."""

    @abstractmethod
    def verdict(self) -> Verdict:
        """Return what was achieved, and the command that trains on it."""

    def open(self) -> None:
        """Begin, with the file claimed."""
        self.file.open()
        if lost := len(self.file.missing):
            logger.warning(
                "%s lacks earlier work on %d of the pictures. The page can put it back.",
                *(self.file.path, lost),
            )
        self._tell()

    def act(self, name: str, arguments: dict[str, Any]) -> Reply:
        """Do one of the `actions` on the file as it is now, and add the summary to its reply."""
        self.file.refresh()
        reply, file = getattr(self, name)(**arguments), self.file
        self._tell()
        summary = {
            "file": file.path.name,
            "revision": file.revision,
            "classes": list(file.counts.items()),
        }
        summary |= {"aliases": list(file.aliases.items()), "notices": list(file.notices)}
        return reply | {"summary": summary | {"missing": len(file.missing)} | self.progress()}

    def look(self) -> Reply:
        """Do nothing, so that a page learns what other tabs and programs have done."""
        return {}

    def undo(self, change: str) -> Reply:
        """Take back the `change` of an earlier reply."""
        return self.shown(self.file.undo(change))

    def add_class(self, name: str) -> Reply:
        """Add a class."""
        return {"change": self.file.add_class(name)}

    def rename(self, old: str, new: str) -> Reply:
        """Rename a class, or merge it into another."""
        return {"change": self.file.rename(old, new)}

    def settle_missing(self, put_back: bool) -> Reply:
        """Put back the work that the file lost while no page was open, or leave it out."""
        return {"change": self.file.settle_missing(put_back)}

    def checked(self, number: object) -> int:
        """Return the number of a picture, as a page has sent it."""
        if type(number) is not int or not 0 <= number < self.pictures:
            raise InputError(f"There is no picture {number!r}.")
        return number

    def _tell(self) -> None:
        for notice in self.file.notices[self._told :]:
            logger.warning("%s", notice)
        self._told = len(self.file.notices)
