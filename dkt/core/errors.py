"""The errors that users see, and the tally of the pictures that a run had to leave out."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

from dkt.core.text import hide_secrets, some

logger = logging.getLogger(__name__)

_MOST_EXPLAINED = 100


class InputError(ValueError):
    """A mistake that the user can mend.

    The message names the file or option, the cause and the remedy. The command line prints it
    without a traceback and exits with status 2.
    """

    def __init__(self, message: str) -> None:
        super().__init__(hide_secrets(message))


class ReadError(InputError):
    """The system did not deliver the file `source`. Unlike faulty content, that may pass."""

    def __init__(self, message: str, source: str = "") -> None:
        super().__init__(message)
        self.source = source


class ObjectStoreError(Exception):
    """An object store cannot be reached, or refuses access. A rerun keeps the finished work.

    It is no `InputError`, because no picture is at fault, and none may be left out for it.
    """

    def __init__(self, message: str) -> None:
        super().__init__(hide_secrets(message))


class AccessRefused(ObjectStoreError):
    """There are no credentials, or they do not allow a request."""


class LeftOut(NamedTuple):
    """A picture that takes no part.

    Attributes
    ----------
    reason
        A few words that it shares with others, such as "unreadable".
    detail
        A sentence about it alone, if any.
    retry
        The file whose reading may succeed later, if any.
    """

    name: str
    reason: str
    detail: str = ""
    retry: str = ""


@dataclass
class _Tally:
    aloud: bool
    entries: dict[str, LeftOut] = field(default_factory=dict)


_tally: ContextVar[_Tally | None] = ContextVar("tally", default=None)


def leave_out(names: Iterable[object], reason: str) -> None:
    """Count pictures that are left out for one `reason`, such as "a copy of a test picture"."""
    record_left_out(LeftOut(hide_secrets(str(name)), reason) for name in names)


def leave_out_unreadable(name: object, error: InputError) -> None:
    """Count a picture that cannot be read. `name` tells it from all others, as its path does."""
    retry = error.source if isinstance(error, ReadError) else ""
    record_left_out([LeftOut(hide_secrets(str(name)), "unreadable", str(error), retry)])


def record_left_out(entries: Iterable[LeftOut]) -> None:
    """Add to the current tally, in which each picture counts once."""
    with counting_left_out():
        tally = _tally.get()
        assert tally is not None
        for entry in entries:
            if entry.name not in tally.entries:
                tally.entries[entry.name] = entry
                if tally.aloud and entry.detail and len(tally.entries) <= _MOST_EXPLAINED:
                    logger.warning("Left out %s", entry.detail)


@contextmanager
def counting_left_out() -> Iterator[None]:
    """End with a line for each reason why pictures were left out, unless a caller counts them."""
    if _tally.get() is not None:
        yield
        return
    with _tallying(aloud=True) as entries:
        yield
    reasons: dict[str, list[str]] = {}
    for entry in entries.values():
        reasons.setdefault(entry.reason, []).append(entry.name)
    for reason, names in reasons.items():
        count = "1 picture" if len(names) == 1 else f"{len(names):,} pictures"
        logger.warning("Left out %s (%s): %s.", count, reason, some(names, 3))


@contextmanager
def collecting_left_out() -> Iterator[Iterable[LeftOut]]:
    """Yield a live view of what the body leaves out, and keep that from the current tally."""
    with _tallying(aloud=False) as entries:
        yield entries.values()


@contextmanager
def _tallying(*, aloud: bool) -> Iterator[dict[str, LeftOut]]:
    tally = _Tally(aloud)
    token = _tally.set(tally)
    try:
        yield tally.entries
    finally:
        _tally.reset(token)
