"""Users' names as keys, as parts of paths and in messages."""

import re
import unicodedata
from collections.abc import Iterable
from difflib import get_close_matches

_NOT_IN_FILE_NAMES = re.compile(r'[\x00-\x1f\x7f/\\:*?"<>|%]|^[.\- ]|[. ]$')
_URL = re.compile(r"(?<![\w+.-])(?!git(?:hub)?://)[\w+.-]+://(?:(?!::[a-z])\S)+")  # org:repo@ref
_LOGIN = re.compile(r"^(?:(https?://)[^/?]+|([^/]+//[^/:?]*:)(?!\d+/)[^?]+)(?=@)", re.IGNORECASE)
_BUCKET = re.compile(r"(?i)^((?:s3a?|gc?s)://)((?:[^/:]*:.*|[^/]*)@)?([^?]*)")
_BUCKET_AS_PATH = re.compile(r"(?i)\b((?:s3a?|gc?s):/)(?:[^/:\s]+:\S*|[^/\s]+)@")  # with one slash
_PARAMETER = re.compile(r"(?<=[?&;#])([\w.-]+)=([^&;#'\"]+)")
_SECRET_NAME = re.compile(r"(?i)auth|cred|hmac|jwt|key$|pass|pwd|secret|session|sig|token")
_SHORTEST_TOKEN = 20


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


def hide_secrets(text: str) -> str:
    """Return `text` with ``***`` for the passwords and tokens of the URLs in it.

    A parameter is a token if its name says so, or if it is long enough to be one.

    >>> hide_secrets("ftp://me:1234@host/a.jpg or https://host/a.jpg?size=2&sig=5678")
    'ftp://me:***@host/a.jpg or https://host/a.jpg?size=2&sig=***'
    """

    def in_parameter(match: re.Match[str]) -> str:
        name, value = match.groups()
        is_long = len(value) >= _SHORTEST_TOKEN and name != "versionId"  # which is S3's, and public
        return f"{name}=***" if is_long or _SECRET_NAME.search(name) else match[0]

    def in_url(match: re.Match[str]) -> str:
        if bucket := _BUCKET.match(match[0]):  # a key's id is hidden too, and & is a plain letter
            query = _PARAMETER.sub(in_parameter, match[0][bucket.end() :])
            return bucket[1] + ("***@" if bucket[2] else "") + bucket[3] + query
        return _PARAMETER.sub(in_parameter, _LOGIN.sub(r"\1\2***", match[0]))

    return _BUCKET_AS_PATH.sub(r"\1***@", _URL.sub(in_url, text)) if ":/" in text else text
