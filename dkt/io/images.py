"""Finding image files, and decoding them as a viewer would show them."""

import errno
import io
import logging
import mimetypes
import re
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import IO, Any

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from dkt.core.errors import InputError
from dkt.core.text import some
from dkt.io.paths import (
    FileRef,
    TarMember,
    is_clutter,
    list_files,
    open_binary,
    read_bytes,
    read_error,
)

logger = logging.getLogger(__name__)

MAX_PIXELS = 250_000_000
FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "GIF", "WEBP", "PPM", "JPEG2000", "AVIF", "HEIF")
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".bmp", ".gif", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif", ".heic", ".heif", ".hif"),
)
PACKED = (".zip", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".7z", ".rar")
_PNG_DEPTH = re.compile(rb"\x00{3}[\x01\x03]sBIT([\x09-\x0f])")
_WHITE_14_BITS = 2**14 - 1
_TOE = 256  # counts, under which the tone curve is about as steep as a plain scale of 10 bits
_TIFF_DEPTH = ExifTags.Base.BitsPerSample, ExifTags.Base.MaxSampleValue

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, decode_threads=1)
# Pillow's own limit is below the size of some phones' photos.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)


def read_image(ref: FileRef | bytes | Image.Image, *, at_least: int | None = None) -> np.ndarray:
    """Decode an image upright, with transparent parts on white.

    Parameters
    ----------
    ref
        A file, its contents, or an open image, which is left as it is.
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
    if isinstance(ref, Image.Image):
        return _to_rgb(ImageOps.exif_transpose(ref))
    name, content = ("The image", ref) if isinstance(ref, bytes) else (ref, read_bytes(ref))
    with open_image(name, content) as image:
        if at_least:
            image.draft(None, (at_least, at_least))
        deep_colour = image.mode == "RGB" and any("RGB;16" in str(t.args) for t in image.tile)
        white = _stated_white(image, content, image) if image.mode[0] == "I" else 0
        ImageOps.exif_transpose(image, in_place=True)
        rgb = _to_rgb(image, white)
        return _deep_colour(image, content, rgb) if deep_colour and rgb.max() < 64 else rgb


def image_size(ref: FileRef) -> tuple[int, int]:
    """The (width, height) of what `read_image` returns, from the file's header."""
    with open_image(ref) as image:
        # Pillow turns a TIFF upright by itself, and reports the size after that.
        turned = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation)
        return (image.height, image.width) if turned in (5, 6, 7, 8) else image.size


def shot(ref: FileRef) -> tuple[datetime | None, list[object]]:
    """When a photo was taken, in its zone if EXIF has one, and its camera's make, model, serial."""
    tag, taken, camera = ExifTags.Base, None, []
    with suppress(ValueError), open_image(ref) as image:
        exif = Image.Image.getexif(image)  # a PNG's own method would decode the pixels
        tags = {**exif, **exif.get_ifd(ExifTags.IFD.Exif)}
        camera = [tags.get(name) for name in (tag.Make, tag.Model, tag.BodySerialNumber)]
        # An editor puts the time of saving in DateTime.
        edited = tag.Software in tags and not any(camera)
        text = tags.get(tag.DateTimeOriginal) or ("" if edited else tags.get(tag.DateTime, ""))
        taken = datetime.strptime(re.sub(r"\D", " ", str(text)[:19]), "%Y %m %d %H %M %S")
        zone = datetime.strptime(str(tags.get(tag.OffsetTimeOriginal))[:6], "%z").tzinfo
        taken = taken.replace(tzinfo=zone)
    return taken, camera


def list_images(folder: str | Path) -> list[str]:
    """The sorted paths (or URLs) of the images in a folder, at any depth."""
    return sorted(path for path in list_files(folder) if is_image(path))


def is_image_name(text: str) -> bool:
    """Whether some text ends as the name or the URL of an image does."""
    return text.lower().endswith(SUFFIXES) or text.partition("?")[0].lower().endswith(SUFFIXES)


def is_image(ref: FileRef) -> bool:
    """Whether a file is meant as an image: by its extension, or its content if that is unknown."""
    name = str(ref).lower()
    if name.endswith(SUFFIXES):
        return True
    if name.endswith(".cls") or mimetypes.guess_type(name)[0]:
        return False
    try:
        with open_binary(ref) as file:
            Image.open(file, formats=FORMATS)
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError) as error:
        # What the system does not deliver may be an image, and is reported when it is read.
        return getattr(error, "errno", None) not in (None, errno.ENOENT, errno.EISDIR, errno.EINVAL)
    return True


@contextmanager
def open_image(ref: FileRef, content: bytes | None = None) -> Iterator[ImageFile.ImageFile]:
    """An image whose header has been read. Any fault in decoding it becomes an InputError."""
    try:
        opened = open_binary(ref) if content is None else io.BytesIO(content)
        with opened as file, Image.open(file, formats=FORMATS) as image:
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
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        if content is None and isinstance(error, OSError) and error.errno:
            raise read_error(ref, error) from None
        raise InputError(f"{ref}: cannot be read ({error}). Replace or remove it.") from None


def _stated_white(image: Any, content: bytes, pixels: Any) -> int:
    """The value of white in the `pixels`, if a deep file says that it uses under 16 bits, or 0."""
    if image.format == "PPM":  # Pillow's own decoders stretch the stated range to 16 bits.
        return 65535 * (image.tile[0].codec_name != "raw" and image.tile[0].args[-1] < 65535)
    if image.format == "TIFF":
        bits, most = (int(np.max(image.tag_v2.get(tag, 0))) for tag in _TIFF_DEPTH)
        return 2**bits - 1 if bits < 16 else most * (most in (1023, 4095, 16383))
    chunk = image.format == "PNG" and _PNG_DEPTH.search(content[:4096])
    if not chunk:
        return 0
    # PNG asks for the bits at the top of the 16, but some cameras leave them at the bottom.
    levels, top = np.asarray(pixels), 2 ** ord(chunk[1]) - 1
    return top if levels.max() <= top and (levels % (65536 // (top + 1)) > 1).any() else 65535


def _to_rgb(image: Image.Image, white: int = 0) -> np.ndarray:
    if image.mode[0] in "IF":
        image = Image.fromarray(to_8_bits(np.asarray(image), white))
    if image.has_transparency_data:
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def _deep_colour(image: Image.Image, content: bytes, high_bytes: np.ndarray) -> np.ndarray:
    """Colour of 10 to 14 bits in a 16-bit file, of which Pillow keeps only the high byte."""
    import cv2  # Slow to import, and seldom needed.

    bgr = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)
    if bgr is None or bgr.shape != high_bytes.shape or not (bgr % 257).any():
        return high_bytes
    if white := _stated_white(image, content, bgr):
        return np.rint(bgr[..., ::-1] * (255 / max(int(bgr.max()), white))).astype(np.uint8)
    return _toned(bgr[..., ::-1])


def _toned(counts: np.ndarray) -> np.ndarray:
    """Return counts of 10 to 14 bits as uint8, on one curve that leaves each depth enough greys."""
    shares = np.log1p(counts.clip(0, _WHITE_14_BITS) / np.float32(_TOE))
    return np.rint(shares * (255 / np.log1p(_WHITE_14_BITS / _TOE))).astype(np.uint8, order="C")


def to_8_bits(grey: np.ndarray, full_scale: float = 0) -> np.ndarray:
    """Return deep grey levels as uint8. `full_scale` is the value of white, if that is known.

    The result depends on no other file, so it is the same in any set and on any worker.
    """
    import cv2  # Slow to import, and seldom needed.

    levels = np.nan_to_num(grey.astype(np.float32), posinf=0, neginf=0)
    # The range is without dead pixels, and without the zeros that stand for no data.
    smooth = cv2.medianBlur(levels, 3)
    live = smooth[smooth != 0]
    low, high = (float(live.min()), float(live.max())) if live.size else (0, float(levels.max()))
    counts = bool((levels == np.rint(levels)).all())
    if low == high:
        high = float(levels.max())
    if high and not (levels % 257).any():  # 8 bits that were widened
        black, white = 0.0, 65535.0
    elif 0 < high - low < high / 4 and high > max(1, full_scale / 8):  # thermal: a narrow band
        span = max(high - low, 255) if counts else high - low
        black, white = (low + high - span) / 2, (low + high + span) / 2
    elif full_scale:
        black, white = 0, max(high, full_scale)
    elif low >= -0.5 and high <= (1 if counts else 1.5):
        black, white = 0, 1
    elif low < high and (low < 0 or not counts):  # measurements, such as degrees
        black, white = low, high
    elif high <= _WHITE_14_BITS:
        return _toned(levels)
    else:
        black, white = 0, max(high, 65535)
    return np.rint((levels - black) * (255 / (white - black))).clip(0, 255).astype(np.uint8)


def find_images(root: str) -> dict[str, FileRef]:
    """Map each image's path within `root`, a folder or a tar file, to where it can be read."""
    return {name: ref for name, ref in find_files(root).items() if is_image(ref)}


def find_files(root: str) -> dict[str, FileRef]:
    """Map each file's path within `root`, a folder or a tar file, to where it can be read.

    An archive counts as a folder of its name: ``n01.tar`` holds ``n01/1.JPEG``.
    """
    if is_tar(root):
        return dict(_members(root))
    files: dict[str, FileRef] = {}
    packed = []
    for path in list_files(root):
        name = path[len(root) + 1 :]
        if is_tar(name):
            files.update((f"{name[:-4]}/{inner}", member) for inner, member in _members(path))
        elif name.lower().endswith(PACKED):
            packed.append(name)
        else:
            files[name] = path
    if packed:
        logger.warning("%s: passed over %s. Unpack compressed archives first.", root, some(packed))
    return files


def is_tar(path: str) -> bool:
    """Whether a file is named as an uncompressed tar archive."""
    return path[-4:].lower() == ".tar"


def _members(archive: str) -> list[tuple[str, TarMember]]:
    """An archive's files by their paths below the one folder, if any, that holds all its images."""
    try:
        with open_binary(archive) as file:
            members = list(_scan(file, archive, "", 0))
    except (OSError, tarfile.TarError) as error:
        if isinstance(error, OSError) and error.errno:
            raise read_error(archive, error) from None
        raise InputError(
            f"{archive} is not a whole, uncompressed tar file ({error}). Replace or unpack it."
        ) from None
    tops = {m.name[: m.name.find("/") + 1] for m in members if is_image(m)}
    top = tops.pop() if len(tops) == 1 else ""
    return [(member.name.removeprefix(top), member) for member in members]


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
