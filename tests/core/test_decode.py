import base64
import io
import json
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps

from convserve import read_image
from convserve.errors import EmptyImageError, ImageError, ImageTooLargeError, UnsupportedImageError
from convserve.imaging.preprocess import to_pixels
from convserve.model.card import ResizeRule
from kit import encode, plain, scene

pillow_heif.register_heif_opener()

FORMATS = ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "GIF", "BMP", "TIFF"]
SMALL = ResizeRule(height=16, width=16, mode="stretch")


def distance(first, second):
    return np.abs(np.asarray(first, float) - np.asarray(second, float)).mean()


def assert_seen_as(data, expected, within=3):
    """At full size, and on the reduced-size path."""
    image = read_image(data)
    assert (image.mode, image.size) == ("RGB", expected.size)
    assert distance(image, expected) <= within
    assert distance(to_pixels(data, SMALL), expected.resize((16, 16), Image.BICUBIC)) <= within + 1


def png(width, height, depth, colour_type, row, *chunks):
    """A PNG of a kind that Pillow cannot write, with every row the same."""
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    parts = [b"IHDR" + header, *chunks, b"IDAT" + zlib.compress((b"\0" + row) * height), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(part) - 4) + part + struct.pack(">I", zlib.crc32(part)) for part in parts
    )


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_is_read_by_its_content(format):
    assert_seen_as(encode(scene(), format), scene(), within=6 if format == "GIF" else 3)


@pytest.mark.parametrize(
    ("mode", "options"), [("RGB", {"progressive": True}), ("L", {}), ("CMYK", {}), ("RGB", {"keep_rgb": True})]
)
def test_kinds_of_jpeg(mode, options):
    image = scene().convert(mode)
    assert_seen_as(encode(image, "JPEG", quality=95, **options), image.convert("RGB"))


@pytest.mark.parametrize("format", ["MPO", "GIF", "PNG", "WEBP", "TIFF"])
def test_only_the_first_frame_counts(format):
    first, second = Image.new("RGB", (80, 60), "red"), Image.new("RGB", (80, 60), "blue")
    assert_seen_as(encode(first, format, save_all=True, append_images=[second]), first)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_images_are_turned_upright_once(format, orientation):
    stored = scene()
    stored.getexif()[0x0112] = orientation
    data = encode(scene(), format, exif=stored.getexif().tobytes())
    assert_seen_as(data, ImageOps.exif_transpose(stored))


@pytest.mark.parametrize(
    "metadata",
    [
        {"exif": b"Exif\0\0not a TIFF header"},
        {"exif": b"Exif\0\0II*\0\xff\xff\xff\x7f"},
        {"exif": b"Exif\0\0II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0\x63\0\0\0\0\0\0\0"},  # orientation 99
        {"icc_profile": b"not a profile"},
        {"icc_profile": ImageCms.ImageCmsProfile(ImageCms.createProfile("LAB")).tobytes()},
    ],
)
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.filterwarnings("ignore:::PIL")
def test_broken_metadata_is_ignored(format, metadata):
    assert_seen_as(encode(scene(), format, **metadata), scene())


def test_a_bad_tag_beside_the_orientation_does_not_hide_it():
    orientation = struct.pack("<HHII", 0x0112, 3, 1, 6)
    resolution_of_minus_one_over_zero = struct.pack("<HHII", 0x011A, 10, 1, 38)
    exif = (
        b"Exif\0\0II*\0\x08\0\0\0\x02\0"
        + orientation
        + resolution_of_minus_one_over_zero
        + struct.pack("<Iii", 0, -1, 0)
    )
    assert_seen_as(encode(scene(), "JPEG", exif=exif), scene().transpose(Image.Transpose.ROTATE_270))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_colour_profile_is_applied(format):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    red_and_blue_swapped = srgb.replace(b"rXYZ", b"temp").replace(b"bXYZ", b"rXYZ").replace(b"temp", b"bXYZ")
    expected = Image.fromarray(np.asarray(scene())[..., ::-1])
    assert_seen_as(encode(scene(), format, icc_profile=red_and_blue_swapped), expected)
    assert_seen_as(encode(scene(), format, icc_profile=srgb), scene())


@pytest.mark.parametrize(("format", "dtype"), [("PNG", "<u2"), ("TIFF", "<u2"), ("TIFF", ">u2")])
def test_16_bits_are_scaled_not_clipped(format, dtype):
    ramp = np.tile(np.arange(256), (64, 1))
    assert_seen_as(encode((ramp * 257).astype(dtype), format), Image.fromarray(ramp.astype(np.uint8)).convert("RGB"), 0)


@pytest.mark.parametrize(
    ("mode", "format"),
    [
        ("RGBA", "PNG"),
        ("LA", "PNG"),
        ("P", "PNG"),
        ("RGBA", "GIF"),
        ("RGBA", "WEBP"),
        ("RGBA", "TIFF"),
        ("RGBA", "AVIF"),
    ],
)
def test_transparency_is_white(mode, format):
    drawing, expected = Image.new("RGBA", (96, 64), (0, 0, 0, 0)), Image.new("RGB", (96, 64), "white")
    for image in (drawing, expected):
        image.paste("black", (0, 0, 48, 64))
    assert_seen_as(encode(drawing.convert(mode), format), expected)


@pytest.mark.parametrize(
    ("depth", "colour_type", "row", "key", "opaque"),
    [
        (1, 0, b"\x40", (0,), 255),
        (2, 0, b"\x60", (1,), 170),
        (4, 0, b"\x35", (3,), 85),
        (8, 0, b"\x30\x55", (0x30,), 85),
        (16, 0, b"\x30\x01\x55\x55", (0x3001,), 85),
        (8, 2, b"\x01\x02\x03\x55\x55\x55", (1, 2, 3), 85),
        (16, 2, b"\x10\x11\x20\x21\x30\x31" + b"\x55" * 6, (0x1011, 0x2021, 0x3031), 85),
    ],
)
def test_a_pngs_transparent_colour_is_white_at_every_depth(depth, colour_type, row, key, opaque):
    data = png(2, 1, depth, colour_type, row, b"tRNS" + struct.pack(f">{len(key)}H", *key))
    assert np.asarray(read_image(data)).tolist() == [[[255] * 3, [opaque] * 3]]


def test_errors_name_their_cause():
    with pytest.raises(EmptyImageError, match="empty"):
        read_image(b"")
    with pytest.raises(UnsupportedImageError, match="not an image"):
        read_image(b"<html>Not found</html>")
    with pytest.raises(UnsupportedImageError, match="floating-point"):
        read_image(encode(np.zeros((4, 4), np.float32), "TIFF"))


@pytest.mark.parametrize("format", ["PPM", "ICO", "PCX", "TGA", "EPS", "JPEG2000"])
def test_pillows_other_formats_are_off(format):
    with pytest.raises(UnsupportedImageError):
        read_image(encode(scene(), format))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("share", [0.03, 0.5, 0.9])
@pytest.mark.filterwarnings("ignore:::PIL")
def test_a_truncated_file_is_called_so(format, share):
    data = encode(scene(), format)
    with pytest.raises(ImageError, match="truncated or damaged"):
        to_pixels(data[: max(20, int(len(data) * share))], SMALL)


@pytest.mark.parametrize("side", [12_000, 60_000])
@pytest.mark.filterwarnings("ignore:::PIL")
def test_too_many_pixels_are_refused_from_the_header(side):
    jpeg = plain("red", (257, 258), "JPEG").replace(struct.pack(">HH", 258, 257), struct.pack(">HH", side, side))
    for data in (png(side, side, 8, 0, b""), jpeg):  # neither has the pixels that it claims
        with pytest.raises(ImageTooLargeError, match="120"):
            read_image(data)


FILES = [encode(scene(48, 32), format) for format in FORMATS]


@given(st.sampled_from(FILES), st.lists(st.tuples(st.integers(0, 400), st.integers(0, 255)), min_size=1, max_size=6))
@pytest.mark.filterwarnings("ignore:::PIL")
def test_damage_gives_pixels_or_an_image_error(data, changes):
    damaged = bytearray(data)
    for position, value in changes:
        damaged[position % len(data)] = value
    try:
        pixels = to_pixels(bytes(damaged), SMALL, max_megapixels=1)
    except ImageError:
        return
    assert pixels.shape == (16, 16, 3)


def shrink_by_area(pixels):
    """[H, W, 3] to [16, 16, 3], each cell the exact mean of what it covers."""
    for _ in range(2):
        running = np.concatenate([np.zeros_like(pixels[:1], float), np.cumsum(pixels, 0, float)])
        edges = np.linspace(0, len(pixels), 17)
        below = np.minimum(edges.astype(int), len(pixels) - 1)
        at_edges = running[below] + (edges - below)[:, None, None] * pixels[below]
        pixels = (np.diff(at_edges, axis=0) * 16 / len(pixels)).swapaxes(0, 1)
    return pixels


@pytest.mark.real_data
@pytest.mark.filterwarnings("ignore:::PIL")
def test_real_files_of_every_kind_match_what_libvips_sees(real_data):
    folder = real_data("formats")
    references = json.loads((folder / "expected.json").read_text())
    wrong = {}
    for name, reference in references.items():
        data = (folder / name).read_bytes()
        full = read_image(data)
        expected = np.frombuffer(base64.b64decode(reference), np.uint8).reshape(16, 16, 3)
        errors = (
            distance(shrink_by_area(np.asarray(full)), expected),
            distance(to_pixels(data, SMALL), full.resize((16, 16), Image.BICUBIC)),
        )
        if max(errors) > 12:
            wrong[name] = errors
    assert len(references) == 176
    assert wrong == {}


def test_the_short_cut_for_plain_jpegs_gives_pillows_pixels():
    for subsampling in (0, 1, 2):
        data = encode(scene(203, 151), "JPEG", subsampling=subsampling)
        assert np.array_equal(read_image(data), Image.open(io.BytesIO(data)))
        with_metadata = encode(scene(203, 151), "JPEG", subsampling=subsampling, exif=Image.Exif().tobytes())
        assert np.array_equal(to_pixels(data, SMALL), to_pixels(with_metadata, SMALL))
