"""Finding image files, and decoding them as a viewer would show them."""

import io
import mimetypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import fsspec
import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from dkt.errors import InputError

MAX_PIXELS = 250_000_000
FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "GIF", "WEBP", "PPM", "JPEG2000", "AVIF")
# HEIC cannot be decoded. It is listed so that such photos are reported, and not passed over.
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".bmp", ".gif", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif", ".heic", ".heif"),
)

# Pillow's own limit is below the size of some phones' photos.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)


class TarMember(NamedTuple):
    """A file inside an uncompressed tar archive, at `offset` and of `size` bytes."""

    archive: str
    name: str
    offset: int
    size: int

    def __str__(self) -> str:
        return f"{self.archive}/{self.name}"


ImageRef = str | Path | TarMember
"""Where an image is: a path, an fsspec URL or a member of a tar archive."""


def read_image(ref: ImageRef, *, at_least: int | None = None) -> np.ndarray:
    """Decode an image upright, with transparent parts on white.

    Parameters
    ----------
    at_least
        Lets a large JPEG be decoded at 1/2, 1/4 or 1/8 of its size, which is much quicker,
        as long as both sides keep this many pixels.

    Returns
    -------
    RGB uint8 of shape (height, width, 3).

    Raises
    ------
    InputError
        If the file is missing, is no image, is cut short or has more than `MAX_PIXELS`.
    """
    with _opened(ref) as image:
        if at_least:
            image.draft(None, (at_least, at_least))
        ImageOps.exif_transpose(image, in_place=True)
        return _to_rgb(image)


def image_size(ref: ImageRef) -> tuple[int, int]:
    """The (width, height) of what `read_image` returns, from the file's header."""
    with _opened(ref) as image:
        # Pillow turns a TIFF upright by itself, and reports the size after that.
        turned = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation)
        return (image.height, image.width) if turned in (5, 6, 7, 8) else image.size


def list_images(folder: str | Path) -> list[str]:
    """The sorted paths (or URLs) of the images in a folder, at any depth."""
    return sorted(path for path in list_files(folder) if is_image(path))


def list_files(folder: str | Path) -> Iterator[str]:
    """Every path under a folder or URL, but for what operating systems leave there.

    Each path is `folder`, a slash and the rest. Links to folders are followed.
    """
    root = str(folder).rstrip("/") or "/"
    if is_url(root):
        filesystem, inner = fsspec.url_to_fs(root)
        names = (path.removeprefix(inner).lstrip("/") for path in filesystem.find(inner))
        return (f"{root}/{name}" for name in names if not is_clutter(name))
    try:
        return iter(_walk(root, ()))
    except OSError as error:
        raise InputError(f"{error.filename}: cannot be listed ({error.strerror}).") from None


def is_image(ref: ImageRef) -> bool:
    """Whether a file is meant as an image: by its extension, or its content if that is unknown."""
    name = str(ref).lower()
    if name.endswith(SUFFIXES):
        return True
    if mimetypes.guess_type(name)[0]:
        return False
    try:
        with open_binary(ref) as file:
            Image.open(file, formats=FORMATS)
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError):
        return False
    return True


def is_url(path: str | Path) -> bool:
    """Whether a path is for fsspec to open."""
    return "://" in str(path)


def is_clutter(name: str) -> bool:
    """Whether a relative path is hidden, like .DS_Store, or in a folder of thumbnails or forks."""
    return any(
        part not in (".", "..") and part.startswith((".", "__MACOSX", "@eaDir"))
        for part in name.split("/")
    )


@contextmanager
def open_binary(ref: ImageRef) -> Iterator[BinaryIO]:
    """Open a path, URL or archive member for reading."""
    if isinstance(ref, TarMember):
        with open_binary(ref.archive) as archive:
            archive.seek(ref.offset)
            yield io.BytesIO(archive.read(ref.size))
    elif is_url(ref):
        filesystem, inner = fsspec.url_to_fs(str(ref))
        with filesystem.open(inner, "rb") as file:
            yield file
    else:
        with Path(ref).open("rb") as file:
            yield file


def _walk(folder: str, above: tuple[str, ...]) -> list[str]:
    real = os.path.realpath(folder)
    if real in above:  # a link back to a parent
        return []
    paths = []
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name[0] in "._@" and is_clutter(entry.name):
                continue
            if entry.is_dir():
                paths += _walk(entry.path, (*above, real))
            elif entry.is_file() or entry.is_symlink():
                paths.append(entry.path)
    return paths


@contextmanager
def _opened(ref: ImageRef) -> Iterator[Image.Image]:
    """An image whose header has been read. Any fault in decoding it becomes an InputError."""
    try:
        with open_binary(ref) as file, Image.open(file, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InputError(
            f"{ref}: has more than the limit of {MAX_PIXELS:,} pixels. Shrink it or cut it up."
        ) from None
    except UnidentifiedImageError:
        raise InputError(
            f"{ref}: is not an image that dkt reads. Convert it to JPEG, PNG or TIFF."
        ) from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{ref}: cannot be read ({cause}). Replace or remove it.") from None


def _to_rgb(image: Image.Image) -> np.ndarray:
    if image.mode[0] in "IF":
        image = Image.fromarray(_to_8_bits(np.asarray(image)))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def _to_8_bits(grey: np.ndarray) -> np.ndarray:
    """Deep grey levels, which Pillow would clip at 255, scaled by the range that they use."""
    grey = np.nan_to_num(grey.astype(np.float32), posinf=0, neginf=0).clip(0)
    top = float(grey.max())
    white = next((level for level in (1, 255, 65535) if top <= level), top)
    return np.rint(grey * (255 / white)).astype(np.uint8)
