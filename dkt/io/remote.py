"""Object stores: which addresses name one, its file system, and its failures in plain words.

Credentials are left to s3fs and gcsfs, which find them on each machine. dkt never holds one.
"""

import logging
import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager

import fsspec

from dkt.core.errors import AccessRefused, InputError, ObjectStoreError
from dkt.core.text import hide_secrets

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_CREDENTIALS = {
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or ~/.aws/credentials",
    "gcs": "GOOGLE_APPLICATION_CREDENTIALS, or gcloud's application default login",
}
_ENDPOINTS = {"s3": "the network and AWS_ENDPOINT_URL", "gcs": "the network"}
_SCHEME = re.compile(r"(?:s3a?|gc?s)://", re.IGNORECASE)
_AS_PATH = re.compile(
    r"(?:^|/)(s3a?|gc?s):/", re.IGNORECASE
)  # with one slash, perhaps made absolute
_REFUSAL = re.compile(r"(?i)forbidden|credential|token|refresh|profile|\b40[13]$")


def is_remote(location: object) -> bool:
    """Whether something is an address such as ``s3://bucket/key`` or ``gs://bucket/key``."""
    return isinstance(location, str) and bool(_SCHEME.match(location))


def require_local(location: object, what: str) -> None:
    """Refuse an address, even one that was made a `Path`, where `what` has to be on a disk."""
    if isinstance(location, str | os.PathLike) and (found := _AS_PATH.search(os.fspath(location))):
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
    bucket, _, key = inner.partition("/")
    if not bucket:
        raise InputError(f"{address} names no bucket. Write {scheme}://BUCKET/FOLDER.")
    if {".", ".."}.intersection(
        key.split("/")
    ):  # as where a table's paths are joined to its folder
        key = posixpath.normpath(f"/{key}")[1:]
    return f"{scheme.lower()}://{bucket}/{key}".rstrip("/")


def locate(address: str, *, asynchronous: bool = False) -> tuple[fsspec.AbstractFileSystem, str]:
    """Return the file system of an address, and the path in it. Use it within `reaching`.

    It keeps no listings, since other processes write too. Zarr wants it `asynchronous`.
    """
    inner, extra = safe_address(address).partition("://")[2], _extra(address)
    os.environ.setdefault("GCSFS_NO_TELEMETRY", "1")
    if not (log := logging.getLogger("gcsfs")).level:  # It logs a failure with the server's words.
        log.setLevel(logging.CRITICAL)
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
    except (InputError, ObjectStoreError, MemoryError):
        raise
    except Exception as error:  # the libraries raise many kinds
        extra, name = _extra(address), failure_name(error)
        if isinstance(error, FileNotFoundError) and name != "NoSuchBucket":
            raise
        # The next try in this process reads the credentials anew.
        fsspec.get_filesystem_class(extra).clear_instance_cache()
        again = "Then run the command again; finished work is kept."
        if isinstance(error, PermissionError) or _REFUSAL.search(name):
            raise AccessRefused(
                f"{address}: access was refused, or there are no credentials ({name}). Check "
                f"{_CREDENTIALS[extra]}, here and on the workers, and what they allow. {again}"
            ) from None
        raise ObjectStoreError(
            f"{address}: the object store did not answer as it should ({name}). Check the "
            f"address, and {_ENDPOINTS[extra]}, here and on the workers. {again}"
        ) from None


def _extra(address: str) -> str:
    return _EXTRAS[address.partition(":")[0].lower()]


def failure_name(error: Exception) -> str:
    """Return a failure's code or type alone. The libraries' own text may quote a credential."""
    response = getattr(error.__cause__, "response", None)
    code = response.get("Error", {}).get("Code") if isinstance(response, dict) else None
    if str(error).startswith("Forbidden:"):  # gcsfs's
        return "Forbidden"
    return str(code or getattr(error, "code", None) or type(error).__name__)
