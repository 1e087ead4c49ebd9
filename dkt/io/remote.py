"""Object stores: which addresses name one, its file system, and its failures in plain words.

Credentials are left to s3fs and gcsfs, which find them on each machine. dkt never holds one.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

import fsspec

from dkt.core.errors import InputError, ObjectStoreError
from dkt.core.text import hide_secrets

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_CREDENTIALS = {
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or ~/.aws/credentials",
    "gcs": "GOOGLE_APPLICATION_CREDENTIALS, or gcloud's application default login",
}
_ENDPOINTS = {"s3": "the network and AWS_ENDPOINT_URL", "gcs": "the network"}
_SCHEME = re.compile(r"(s3a?|gc?s):/(/?)", re.IGNORECASE)  # pathlib drops the second slash
_REFUSAL = re.compile(r"(?i)forbidden|credential|token|refresh|profile|\b40[13]$")


def is_remote(location: object) -> bool:
    """Whether something is an address such as ``s3://bucket/key`` or ``gs://bucket/key``."""
    return isinstance(location, str) and bool((found := _SCHEME.match(location)) and found[2])


def require_local(location: object, what: str) -> None:
    """Refuse an address, even one that was made a `Path`, where `what` has to be on a disk."""
    if isinstance(location, str | os.PathLike) and (found := _SCHEME.match(os.fspath(location))):
        raise InputError(
            f"{what} cannot be in an object store ({found[1]}://). Give a path on a disk, and "
            "copy between the two with the store's own tools."
        )


def safe_address(address: str) -> str:
    """Return an address as it may be stored and shown, or refuse one that holds credentials."""
    scheme, _, inner = address.partition("://")
    if hide_secrets(address) != address:
        raise InputError(
            f"{address} holds credentials, which would be stored with the results. Take them "
            f"out, and give them in {_CREDENTIALS[_extra(address)]}."
        )
    if not inner.partition("/")[0]:
        raise InputError(f"{address} names no bucket. Write {scheme}://BUCKET/FOLDER.")
    return f"{scheme.lower()}://{inner.rstrip('/')}"


def locate(address: str, *, asynchronous: bool = False) -> tuple[fsspec.AbstractFileSystem, str]:
    """Return the file system of an address, and the path in it. Use it within `reaching`.

    It keeps no listings, since other processes write too. Zarr wants it `asynchronous`.
    """
    inner, extra = safe_address(address).partition("://")[2], _extra(address)
    os.environ.setdefault("GCSFS_NO_TELEMETRY", "1")
    try:
        kind = fsspec.get_filesystem_class(extra)
    except ImportError:
        raise ObjectStoreError(
            f"{address} needs the {extra} extra, here and on the workers. In dkt's folder, run: "
            f"pip install '.[{extra}]'"
        ) from None
    with reaching(address):
        return kind(asynchronous=asynchronous, use_listings_cache=False), inner


@contextmanager
def reaching(address: str) -> Iterator[None]:
    """Turn what the body's requests raise into an `ObjectStoreError`, unless an object is missing.

    fsspec's ``exists``, ``isfile`` and ``isdir`` answer False in an outage, so ask ``info``.
    """
    try:
        yield
    except (FileNotFoundError, InputError, ObjectStoreError, MemoryError):
        raise
    except Exception as error:  # the libraries raise many kinds
        extra = _extra(address)
        # The next try in this process reads the credentials anew.
        fsspec.get_filesystem_class(extra).clear_instance_cache()
        raise ObjectStoreError(
            f"{address}: {_explain(error, extra)} Then run the command again; finished work "
            "is kept."
        ) from None


def _extra(address: str) -> str:
    return _EXTRAS[address.partition(":")[0].lower()]


def _explain(error: Exception, extra: str) -> str:
    """Name a failure by its code or type alone. The libraries' own text may quote a credential."""
    response = getattr(error.__cause__, "response", None)
    code = response.get("Error", {}).get("Code") if isinstance(response, dict) else None
    name = str(code or getattr(error, "code", None) or type(error).__name__)
    if extra == "gcs" and str(error).startswith("Forbidden"):
        name = "Forbidden"
    if isinstance(error, PermissionError) or _REFUSAL.search(name):
        return (
            f"access was refused, or there are no credentials ({name}). Check "
            f"{_CREDENTIALS[extra]}, here and on the workers, and what they may do in the bucket."
        )
    return (
        f"the object store did not answer as it should ({name}). Check the address, and "
        f"{_ENDPOINTS[extra]}, here and on the workers."
    )
