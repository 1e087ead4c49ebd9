"""Where a feature store is: at a `Path`, or at an `Address` in an object store."""

import asyncio
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from zarr.storage import FsspecStore

from dkt.core.errors import InputError, ObjectStoreError
from dkt.io.output import atomic_write, link_file
from dkt.io.remote import is_remote, locate, reaching, require_local, safe_address

T = TypeVar("T")

_THREADS = ThreadPoolExecutor(8)  # they last, since fsspec may keep a connection for each


@dataclass(frozen=True)
class Address:
    """An object, or a folder of them, with those methods of a `Path` that stores need.

    It is no `os.PathLike`, so it cannot become a folder called ``s3:`` by mistake.
    """

    url: str

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "Address":
        return Address(f"{self.url}/{name}".rstrip("/"))

    @property
    def name(self) -> str:
        """The last part."""
        return self.url.rpartition("/")[2]

    def resolve(self) -> "Address":
        """Return it as it is: buckets have no links."""
        return self

    def stat(self) -> dict[str, Any]:
        """Return what fsspec knows of it, or raise `FileNotFoundError`."""
        return self.ask("info")

    def exists(self) -> bool:
        """Whether there is such an object, or one within such a folder."""
        try:
            return bool(self.stat())
        except FileNotFoundError:
            return False

    def read_bytes(self, start: int | None = None, end: int | None = None) -> bytes:
        """Return the object's content, or a slice of it."""
        try:
            return self.ask("cat_file", start=start, end=end)
        except ObjectStoreError:
            if start is not None and self.stat()["size"] <= max(start, 0):
                return b""
            raise

    def files(self) -> list[str]:
        """Return the paths of all objects within this folder, from here."""
        folder = f"{locate(self.url)[1]}/"
        try:
            found = self.ask("find")
        except FileNotFoundError:
            return []
        inside = (path for path in found if path.startswith(folder) and not path.endswith("/"))
        return sorted(path.removeprefix(folder) for path in inside)

    def ask(self, method: str, *values: Any, **options: Any) -> Any:
        """Call a method of fsspec's on it."""
        filesystem, inner = locate(self.url)
        try:
            with reaching(self.url):
                return getattr(filesystem, method)(inner, *values, **options)
        except FileNotFoundError:
            if method == "pipe_file":
                raise ObjectStoreError(
                    f"{self.url} cannot be written, since there is no such bucket. Create it, or "
                    "check the address."
                ) from None
            raise


Place = Path | Address


def place_of(location: "str | Place") -> Place:
    """Return the absolute place that a user names."""
    if isinstance(location, Address):
        return location
    if is_remote(location):
        return Address(safe_address(str(location)))
    require_local(location, "What is given as a Path, and not as text,")
    if "://" in str(location):
        raise InputError(f"A store cannot be at {location}. Give a path, s3:// or gs://.")
    return Path(location).absolute()


def for_zarr(place: Place) -> Any:
    """Return what Zarr and xarray take for a place."""
    if isinstance(place, Path):
        return place
    return FsspecStore(_Requests(place.url.partition("://")[0]), path=locate(place.url)[1])


def side_by_side(place: Place, function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    """Map a function that waits for `place`. A bucket is slow to answer, but answers many."""
    if isinstance(place, Path):
        return list(map(function, items))
    futures = [_THREADS.submit(function, item) for item in items]
    try:
        return [future.result() for future in futures]
    finally:
        wait([future for future in futures if not future.cancel()])


def write_file(file: Place, *pieces: bytes | memoryview) -> None:
    """Write a file or an object, whole or not at all."""
    if isinstance(file, Address):
        file.ask("pipe_file", b"".join(pieces))
    else:
        with atomic_write(file) as draft, draft.open("wb") as stream:
            stream.writelines(pieces)


def copy_file(source: Place, file: Place) -> None:
    """Copy within a disk or a bucket, where no byte passes through this process."""
    if isinstance(source, Path) and isinstance(file, Path):
        link_file(source, file)
    else:
        Address(str(source)).ask("cp_file", locate(str(file))[1])


def remove_objects(folder: Address, names: Iterable[str]) -> None:
    """Delete some of the `files` of a folder."""
    side_by_side(folder, lambda name: (folder / name).ask("rm_file"), names)


@dataclass(frozen=True)
class _Requests:
    """Zarr's file system. Its requests fail as all others do, with no credential in the message."""

    scheme: str
    async_impl = asynchronous = True

    def __getattr__(self, method: str) -> Any:
        return partial(self._ask, method.removeprefix("_"))

    async def _rm(self, path: str, recursive: bool = False) -> None:
        """fsspec's own would take a name such as ``a*`` for a pattern."""
        address = Address(f"{self.scheme}://{path}".rstrip("/"))
        for name in await asyncio.to_thread(address.files) if recursive else [""]:
            await asyncio.to_thread((address / name).ask, "rm_file")

    async def _ask(self, method: str, path: str, *values: Any, **options: Any) -> Any:
        address = Address(f"{self.scheme}://{path}")
        call = address.exists if method == "exists" else partial(address.ask, method)
        return await asyncio.to_thread(call, *values, **options)
