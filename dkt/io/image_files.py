"""The images under a folder or in tar archives, which are read in place."""

import logging
import os
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from dkt.errors import InputError
from dkt.io.images import ImageRef, TarMember, is_clutter, is_image, is_url, list_files, open_binary
from dkt.io.text import some

logger = logging.getLogger(__name__)

PACKED = (".zip", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".7z", ".rar")


def find_images(root: str) -> dict[str, ImageRef]:
    """Map each image's path within `root`, a folder or a tar file, to where it can be read.

    An archive counts as a folder of its name: ``n01.tar`` holds ``n01/1.JPEG``.
    """
    if is_tar(root):
        return dict(_members(root))
    images: dict[str, ImageRef] = {}
    packed = []
    for path in list_files(root):
        name = path[len(root) + 1 :]
        if is_tar(name):
            images.update((f"{name[:-4]}/{inner}", member) for inner, member in _members(path))
        elif is_image(path):
            images[name] = path
        elif name.lower().endswith(PACKED):
            packed.append(name)
    if packed:
        logger.warning("%s: passed over %s. Unpack compressed archives first.", root, some(packed))
    return images


def is_tar(path: str) -> bool:
    """Whether a file is named as an uncompressed tar archive."""
    return path[-4:].lower() == ".tar"


def stamp(ref: ImageRef) -> tuple[int, ...]:
    """Sizes and times that change when an image does; none for a URL or a missing file."""
    if isinstance(ref, TarMember):
        return ref.offset, ref.size, *stamp(ref.archive)
    try:
        status = None if is_url(ref) else os.stat(ref)  # noqa: PTH116 (Path is 3 times slower)
    except (OSError, ValueError):
        status = None
    return (status.st_size, status.st_mtime_ns) if status else ()


def _members(archive: str) -> list[tuple[str, TarMember]]:
    """An archive's images by their paths below the one folder, if any, that holds them all."""
    try:
        with open_binary(archive) as file:
            members = [member for member in _scan(file, archive, "", 0) if is_image(member)]
    except (OSError, tarfile.TarError) as error:
        raise InputError(
            f"{archive} is not a whole, uncompressed tar file ({error}). Replace or unpack it."
        ) from None
    tops = {member.name.partition("/")[0] for member in members}
    wrapped = len(tops) == 1 and "/" in members[0].name
    return [(m.name.partition("/")[2] if wrapped else m.name, m) for m in members]


def _scan(file: IO[bytes], archive: str, folder: str, offset: int) -> Iterator[TarMember]:
    """The files in an archive and, as ILSVRC packs its classes, in archives directly within it."""
    with tarfile.open(fileobj=file, mode="r:") as tar:
        for member in tar:
            name, start = folder + Path(member.name).as_posix(), offset + member.offset_data
            if not member.isfile() or is_clutter(name):
                continue
            if is_tar(name) and not offset and (inner := tar.extractfile(member)):
                yield from _scan(inner, archive, f"{name[:-4]}/", start)
            else:
                yield TarMember(archive, name, start, member.size)
