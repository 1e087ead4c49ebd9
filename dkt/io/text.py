"""Text files, and users' names as keys and as parts of paths."""

import logging
import re
import unicodedata
from collections.abc import Iterable
from difflib import get_close_matches
from os import PathLike, fspath

from dkt.errors import InputError
from dkt.io.images import open_binary

logger = logging.getLogger(__name__)

_NOT_IN_FILE_NAMES = re.compile(r'[\x00-\x1f\x7f/\\:*?"<>|%]|^[.\- ]|[. ]$')


def read_bytes(path: str | PathLike[str]) -> bytes:
    """Return the contents of a user's file, given as a path or an fsspec URL."""
    try:
        with open_binary(fspath(path)) as file:
            return file.read()
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path.") from None
    except IsADirectoryError:
        raise InputError(f"{path} is a folder. Name a file.") from None
    except (OSError, ImportError, ValueError) as error:
        raise InputError(f"{path} cannot be read: {error}") from None


def read_text(path: str | PathLike[str]) -> str:
    """Return the text of a user's file, with every line ending in a line feed."""
    from ftfy import guess_bytes  # Slow to import, and workers seldom need it.

    try:
        text, encoding = guess_bytes(read_bytes(path))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not text, or is cut short. Save it as UTF-8.") from None
    if not encoding.startswith("utf"):
        logger.warning(
            "%s is not UTF-8, and is read as Western European text. If names come out garbled, "
            "save it as UTF-8.",
            path,
        )
    return re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))


def read_ascii(path: str | PathLike[str]) -> str:
    """Return a file's ASCII characters in lower case, which is enough to tell what it is."""
    return read_bytes(path).replace(b"\0", b"").decode("ascii", "ignore").lower().strip()


def tidy(text: str) -> str:
    """Return a name without the differences that nobody sees: spacing and the form of accents."""
    return " ".join(unicodedata.normalize("NFC", text).replace("\0", "").split())


def fold(text: str) -> str:
    """Return a key under which spellings that differ in case, spacing or accent form are equal."""
    return tidy(unicodedata.normalize("NFKC", text)).casefold()


def safe_name(text: str) -> str:
    """Return `text` as one harmless file name. Different texts give different names.

    Separators and other characters with a meaning in paths are percent-encoded, so that
    ``../x`` becomes ``%2E.%2Fx``.
    """
    return _NOT_IN_FILE_NAMES.sub(lambda match: f"%{ord(match[0]):02X}", text) or "%"


def some(names: Iterable[object], limit: int = 5) -> str:
    """Return the first few of `names` for a message, such as ``a, b and 12 more``."""
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - limit:,} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest


def choices(wrong: str, names: Iterable[str]) -> str:
    """Return the names that exist for a message, those most like the `wrong` one first."""
    listed = sorted(names)
    close = get_close_matches(wrong, listed)
    return some([*close, *(name for name in listed if name not in close)], limit=100) or "none"
