import errno
import os
import struct
import zlib
from pathlib import Path

import cv2
import fsspec
import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from dkt.core.errors import InputError, ReadError
from dkt.io.images import find_images, image_size, list_images, read_image, to_8_bits
from tests.io.photos import save, stripes

PHOTO = stripes(0.3, 0, (24, 40))
GREY = PHOTO[..., 0]
STORED = {
    1: PHOTO,
    2: PHOTO[:, ::-1],
    3: PHOTO[::-1, ::-1],
    4: PHOTO[::-1],
    5: PHOTO.swapaxes(0, 1),
    6: np.rot90(PHOTO),
    7: PHOTO[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(PHOTO, -1),
}


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", STORED)
def test_every_orientation_is_made_upright(tmp_path, orientation, kind):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = save(tmp_path / "a", STORED[orientation], format=kind, exif=exif, lossless=True)
    assert np.array_equal(read_image(path), PHOTO)
    assert image_size(path) == (40, 24)


def test_real_exif_files_show_one_scene(data):
    paths = list_images(data / "odd-files" / "exif")
    small = [cv2.resize(read_image(p), (20, 15), interpolation=cv2.INTER_AREA) for p in paths]
    assert [image_size(path) for path in paths] == [(600, 450)] * 4
    assert np.corrcoef([image.ravel() for image in small]).min() > 0.98


@pytest.mark.parametrize(
    ("pixels", "kind"),
    [
        (GREY, "PNG"),
        (np.dstack([GREY, np.full_like(GREY, 255)]), "PNG"),
        (GREY * np.uint16(257), "PNG"),
        (GREY * np.uint16(257), "TIFF"),
        (GREY * np.uint16(257), "PPM"),
        (GREY / np.float32(255), "TIFF"),
    ],
)
def test_grey_of_any_depth(tmp_path, pixels, kind):
    path = save(tmp_path / "a.JPEG", pixels, format=kind)
    assert np.array_equal(read_image(path), np.dstack([GREY] * 3))


def test_16_bit_colour(tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), PHOTO[..., ::-1] * np.uint16(257))
    assert np.array_equal(read_image(tmp_path / "a.png"), PHOTO)


def read_ramp(path, top, channels):
    """Return the grey of each count up to `top`, in a 16-bit file that states no depth."""
    counts = np.tile(np.arange(top + 1, dtype=np.uint16)[:, None], (3, 1, channels))
    cv2.imwrite(str(path), counts)
    return read_image(path)[0, :, 0]


@pytest.mark.parametrize("channels", [1, 3])
def test_frames_of_10_to_14_bits_share_one_scale(tmp_path, channels):
    whole = read_ramp(tmp_path / "a.png", 16383, channels)
    assert whole[[0, 1023, 4095, 16383]].tolist() == [0, 98, 173, 255]
    for top in 300, 1500, 4000, 9000:
        assert np.array_equal(read_ramp(tmp_path / "a.png", top, channels), whole[: top + 1])


@pytest.mark.parametrize("channels", [1, 3])
def test_frames_of_16_bits_share_one_scale(tmp_path, channels):
    for top in 20_000, 65_535:
        grey = read_ramp(tmp_path / "a.png", top, channels)
        assert np.abs(grey - np.arange(top + 1) / 257).max() <= 1


def test_colour_that_states_its_depth_has_that_scale(tmp_path):
    levels = np.tile(np.arange(2000, dtype=np.uint16)[:, None], (3, 1, 3))
    png, chunk = cv2.imencode(".png", levels)[1].tobytes(), b"sBIT\x0c\x0c\x0c"
    stated = png[:33] + (3).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) + png[33:]
    assert np.abs(read_image(stated) - levels / 4095 * 255).max() <= 1


def save_12_bits(path, levels, kind):
    if kind == "PGM":
        path.write_bytes(b"P5 %d %d 4095\n" % levels.shape[::-1] + levels.astype(">u2").tobytes())
    elif kind == "TIFF":
        save(path, levels, format="TIFF", tiffinfo={281: 4095})
    else:
        chunks = PngImagePlugin.PngInfo()
        chunks.add(b"sBIT", b"\x0c")
        save(path, levels << 4 if kind == "PNG" else levels, format="PNG", pnginfo=chunks)
    return path


@pytest.mark.parametrize("kind", ["PGM", "TIFF", "PNG", "PNG in the low bits"])
@pytest.mark.parametrize(("low", "high"), [(0, 4095), (0, 2000), (0, 250), (250, 300)])
def test_a_stated_depth_gives_all_frames_one_scale(tmp_path, kind, low, high):
    levels = np.tile(np.linspace(low, high, 40), (8, 1)).astype(np.uint16)
    grey = read_image(save_12_bits(tmp_path / "a", levels, kind))[..., 0]
    assert np.abs(grey - levels / 4095 * 255).max() <= 1


def test_a_dark_photo_that_was_widened_to_16_bits_stays_dark(tmp_path):
    path = save(tmp_path / "a.png", GREY // 8 * np.uint16(257))
    assert np.array_equal(read_image(path)[..., 0], GREY // 8)
    cv2.imwrite(str(path), PHOTO[..., ::-1] // 8 * np.uint16(257))
    assert np.array_equal(read_image(path), PHOTO // 8)


def test_a_darker_frame_never_comes_out_brighter():
    ramps = (np.linspace(0, top, 64).astype(np.uint16)[None] for top in range(2, 2**14, 61))
    assert (np.diff([int(to_8_bits(ramp).max()) for ramp in ramps]) >= 0).all()


@pytest.mark.parametrize(
    ("cold", "warm", "kind"),
    [(7900, 7960, "u2"), (29315, 30815, "u2"), (288.5, 305.2, "f4"), (-12.5, -3.5, "f4")],
)
def test_a_warm_animal_stands_out_despite_dead_pixels(tmp_path, cold, warm, kind):
    frame = np.full((40, 40), cold, kind)
    frame[10:14, 10:14], frame[30, 30], frame[35, 5] = warm, 65535, 0
    grey = read_image(save(tmp_path / "a.tiff", frame, format="TIFF"))[..., 0].astype(int)
    assert grey[12, 12] - grey[0, 0] == (60 if warm == 7960 else 255)


def test_heic_is_read_upright():
    path = Path(__file__).with_name("turned.heic")  # PHOTO, stored on its side
    assert image_size(path) == (40, 24)
    assert np.abs(read_image(path) - PHOTO.astype(int)).mean() < 3
    with pytest.raises(InputError, match="The image"):
        read_image(path.read_bytes()[:-200])


def test_contents_and_open_images_read_like_files(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = save(tmp_path / "a.png", STORED[6], exif=exif)
    with Image.open(path) as image:
        assert np.array_equal(read_image(image), PHOTO)
        assert image.size == (24, 40)
    assert np.array_equal(read_image(path.read_bytes()), PHOTO)


@pytest.mark.parametrize("read", [read_image, image_size, find_images])
def test_a_fault_of_the_system_is_no_fault_of_the_file(tmp_path, monkeypatch, read):
    def fail(*_, **__):
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(Path, "open", fail)
    with pytest.raises(ReadError, match="Permission denied"):
        read(str(tmp_path / "a.tar"))


def test_cmyk(tmp_path):
    Image.fromarray(PHOTO).convert("CMYK").save(tmp_path / "a.jpg", quality=100)
    assert np.abs(read_image(tmp_path / "a.jpg") - PHOTO.astype(int)).max() < 4


def test_transparent_parts_are_white(tmp_path):
    alpha, expected = np.full_like(GREY, 255), PHOTO.copy()
    alpha[:5], expected[:5] = 0, 255
    assert np.array_equal(read_image(save(tmp_path / "a", np.dstack([PHOTO, alpha]))), expected)


@pytest.mark.parametrize("name", ["a.png", "a.gif"])
def test_palette(tmp_path, name):
    image = Image.fromarray(np.array([[0, 1, 2]], np.uint8))
    image.putpalette([200, 0, 0, 0, 100, 0, 9, 9, 9])
    image.save(tmp_path / name, transparency=2)
    assert read_image(tmp_path / name).tolist() == [[[200, 0, 0], [0, 100, 0], [255, 255, 255]]]


def test_50_megapixels_whole_or_reduced(tmp_path):
    Image.new("L", (8192, 6144), 90).save(tmp_path / "a.jpg")
    assert read_image(tmp_path / "a.jpg").shape == (6144, 8192, 3)
    assert read_image(tmp_path / "a.jpg", at_least=300).shape == (768, 1024, 3)


@pytest.mark.filterwarnings("ignore:Image size")
@pytest.mark.parametrize("side", [16_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    png = bytearray(save(tmp_path / "a.png").read_bytes())
    png[16:24] = struct.pack(">II", side, side)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    (tmp_path / "a.png").write_bytes(png)
    with pytest.raises(InputError, match=r"a\.png.*limit of 250,000,000 pixels"):
        read_image(tmp_path / "a.png")


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP", "GIF", "BMP", "AVIF"])
def test_a_damaged_file_is_named(tmp_path, kind):
    path = save(tmp_path / "cut.img", PHOTO, format=kind)
    whole = path.read_bytes()
    for length in (0, 3, 30, len(whole) // 2):
        path.write_bytes(whole[:length])
        with pytest.raises(InputError, match=r"cut\.img"):
            read_image(path)


def test_listing_goes_by_content_and_skips_clutter(tmp_path):
    wanted = ["B.JPEG", "café au lait.png", "deep/er/no-extension", "scan.2020.01"]
    wanted.append(os.fsdecode(b"\xe9.png"))
    for name in [*wanted, "._B.JPEG", ".thumbs/a.png", "__MACOSX/a.png"]:
        save(tmp_path / name)
    for name in (".DS_Store", "README", "Thumbs.db", "B.xml"):
        (tmp_path / name).write_text("not an image")
    (tmp_path / "deep" / "loop").symlink_to(tmp_path)
    assert list_images(tmp_path) == [str(tmp_path / name) for name in wanted]
    assert all(read_image(path).shape == (28, 28, 3) for path in list_images(tmp_path))


def test_urls(tmp_path):
    root = f"memory://{tmp_path.name}"
    with fsspec.open(f"{root}/a/b [1].png", "wb") as file:
        file.write(save(tmp_path / "a.png", PHOTO).read_bytes())
    (url,) = list_images(root)
    assert url == f"{root}/a/b [1].png"
    assert np.array_equal(read_image(url), PHOTO)
