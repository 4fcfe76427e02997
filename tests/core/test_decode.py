import base64
import contextlib
import io
import json
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import _pillow_heif
import numpy as np
import pillow_heif
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps, _avif

from convserve import read_image
from convserve.errors import EmptyImageError, ImageError, ImageTooLargeError, UnsupportedImageError
from convserve.imaging import frames, jpeg
from convserve.imaging.preprocess import to_pixels
from convserve.model.card import ResizeRule
from kit import encode, plain, scene

pillow_heif.register_heif_opener()

FORMATS = ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "GIF", "BMP", "TIFF"]
SMALL = ResizeRule(height=16, width=16, mode="stretch")


@pytest.fixture(autouse=True, scope="module")
def webp_is_large_when_png_is():
    """So that images of 600x520, which are quick to write, reach libvips in both formats."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(frames, "_LARGE_WEBP_PIXELS", 512 * 512)
        yield


def distance(first, second):
    return np.abs(np.asarray(first, float) - np.asarray(second, float)).mean()


def assert_seen_as(data, expected, within=3):
    """At full size, and on the reduced-size path."""
    image = read_image(data)
    assert (image.mode, image.size) == ("RGB", expected.size)
    assert distance(image, expected) <= within
    assert distance(to_pixels(data, SMALL), expected.resize((16, 16), Image.BICUBIC)) <= within + 1


def assert_damaged(data):
    with pytest.raises(ImageError, match="truncated or damaged") as refusal:
        to_pixels(data, SMALL)
    assert refusal.value.code == "damaged_image"


def textured(width, height):
    """`scene` with fine detail, in brightness and in colour."""
    grain = np.random.default_rng(0).integers(0, 64, (height, width, 3))
    return Image.fromarray((np.asarray(scene(width, height)) * 0.75 + grain).astype(np.uint8))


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
    stored = scene(600, 520) if orientation == 6 else scene()  # a large PNG or WebP is read in another way
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encode(stored, format, exif=exif.tobytes())
    stored.getexif()[0x0112] = orientation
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


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("size", [(160, 120), (600, 520)])
def test_a_colour_profile_is_applied(format, size):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    red_and_blue_swapped = srgb.replace(b"rXYZ", b"temp").replace(b"bXYZ", b"rXYZ").replace(b"temp", b"bXYZ")
    expected = Image.fromarray(np.asarray(scene(*size))[..., ::-1])
    assert_seen_as(encode(scene(*size), format, icc_profile=red_and_blue_swapped), expected)
    assert_seen_as(encode(scene(*size), format, icc_profile=srgb), scene(*size))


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
@pytest.mark.parametrize("large_side", [1, 512], ids=["libvips", "Pillow"])
def test_a_pngs_transparent_colour_is_white_at_every_depth(
    depth, colour_type, row, key, opaque, large_side, monkeypatch
):
    monkeypatch.setattr(frames, "_LARGE_PNG_SIDE", large_side)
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
@pytest.mark.parametrize("size", [(160, 120), (640, 520)])
@pytest.mark.filterwarnings("ignore:::PIL")
def test_a_truncated_file_is_called_so(format, size):
    data = encode(scene(*size), format)
    for share in (0.03, 0.5, 0.9):
        assert_damaged(data[: max(20, int(len(data) * share))])


def test_a_progressive_jpeg_that_is_cut_in_a_scan_that_is_skipped_is_refused():
    data = encode(textured(640, 520), "JPEG", progressive=True)
    last_scan = data.rindex(b"\xff\xda")
    for end in (len(data) // 2, last_scan, last_scan + 7, last_scan + 100):
        assert_damaged(data[:end])


@pytest.fixture(scope="module")
def tiled():
    """A HEIC in twelve tiles, as phones write them."""
    data = encode(scene(256, 192), "HEIF", tile_size=64)
    assert_seen_as(data, scene(256, 192))
    return data


def test_a_tiled_heic_is_refused_wherever_it_is_cut(tiled):
    for end in range(20, len(tiled), 37):
        assert_damaged(tiled[:end])


@pytest.mark.parametrize("filling", [b"\0", b"\xff"])
def test_a_tiled_heic_whose_last_tiles_were_never_written_is_refused(tiled, filling):
    middle = (tiled.index(b"mdat") + len(tiled)) // 2
    assert_damaged(tiled[:middle].ljust(len(tiled), filling))


def test_a_heic_that_names_a_tile_that_it_lacks_is_refused(tiled):
    last_tile = tiled.index(b"dimg") + 8 + 2 * 11
    assert_damaged(tiled[:last_tile] + b"\x7f\x7f" + tiled[last_tile + 2 :])


def test_a_heic_in_the_green_of_a_missing_tile_is_read():
    green = Image.new("RGB", (128, 128), (0, 135, 0))
    assert_seen_as(encode(green, "HEIF", tile_size=64), green)


@pytest.mark.real_data
@pytest.mark.filterwarnings("ignore:::PIL")
def test_each_cut_of_a_real_file_is_refused_or_gives_the_whole_image(real_data):
    folder, partial = real_data("formats"), []
    for name in json.loads((folder / "expected.json").read_text()):
        data = (folder / name).read_bytes()
        for read in (lambda file: to_pixels(file, SMALL), read_image):
            whole = read(data)
            for end in [int(len(data) * share) for share in (0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99)] + [-20, -1]:
                with contextlib.suppress(ImageError):
                    if not np.array_equal(read(data[:end]), whole):
                        partial.append((name, end))
    assert partial == []


@pytest.mark.parametrize("side", [12_000, 60_000])
@pytest.mark.filterwarnings("ignore:::PIL")
def test_too_many_pixels_are_refused_from_the_header(side):
    jpeg = plain("red", (257, 258), "JPEG").replace(struct.pack(">HH", 258, 257), struct.pack(">HH", side, side))
    gif, webp = (
        plain("red", (257, 258), format).replace(struct.pack("<HH", 257, 258), struct.pack("<HH", claim, claim))
        for format, claim in (("GIF", side), ("WEBP", min(side, 16_383)))
    )
    pngs = png(side, side, 8, 0, b""), png(2**30, side, 8, 0, b"")
    for data in (*pngs, jpeg, gif, webp):  # none has the pixels that it claims
        with pytest.raises(ImageTooLargeError, match=r"megapixels; the limit is 120 "):
            read_image(data)


@pytest.mark.parametrize("format", FORMATS)
def test_our_limit_decides_and_pillows_does_not(format, monkeypatch):
    small = encode(scene(), format, disposal=2)
    data = encode(scene(600, 520), format, disposal=2)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert read_image(small).size == scene().size
    assert read_image(data, max_megapixels=0.32).size == (600, 520)
    with pytest.raises(ImageTooLargeError, match=r"0\.312 megapixels; the limit is 0\.31 "):
        read_image(data, max_megapixels=0.31)
    assert Image.MAX_IMAGE_PIXELS == 100


def run_on_every_format(script, tmp_path):
    """In a new process, which has read nothing yet."""
    for format in FORMATS:
        (tmp_path / format).write_bytes(encode(scene(1000, 1000) if format == "WEBP" else scene(600, 520), format))
    prologue = "import pathlib, sys; files = [path.read_bytes() for path in pathlib.Path(sys.argv[1]).iterdir()]\n"
    done = subprocess.run(
        [sys.executable, "-c", prologue + script, tmp_path], capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, done.stderr) == (0, "")


def test_the_settings_of_pillow_and_pillow_heif_stay_as_they_were(tmp_path):
    script = """
import pillow_heif
from PIL import AvifImagePlugin, Image, ImageFile

def settings():
    options = {name: value for name, value in vars(pillow_heif.options).items() if name.isupper()}
    limits = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, AvifImagePlugin.DEFAULT_MAX_THREADS
    return options, limits, "HEIF" in Image.OPEN

before = settings()
import convserve
for file in files:
    convserve.read_image(file, max_megapixels=500)
assert settings() == before
"""
    run_on_every_format(script, tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="only there do we and PyTorch's loaders fork")
def test_a_forked_process_reads_what_its_parent_has_read(tmp_path):
    script = """
import os, signal, warnings
from convserve import read_image

images = [read_image(file) for file in files]
warnings.simplefilter("ignore", DeprecationWarning)
if os.fork() == 0:
    signal.alarm(30)
    os._exit([read_image(file) for file in files] != images)
assert os.wait()[1] == 0
"""
    run_on_every_format(script, tmp_path)


@pytest.mark.parametrize("format", ["AVIF", "HEIF"])
def test_decoders_threads_follow_the_cpu_quota(format, monkeypatch):
    data, seen = encode(scene(), format), []
    module, name, position = (_avif, "AvifDecoder", 2) if format == "AVIF" else (_pillow_heif, "load_file", 1)
    real = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: seen.append(arguments[position]) or real(*arguments))
    monkeypatch.setattr(frames, "_threads", lambda: 7)
    read_image(data)
    assert seen == [7]


FILES = [encode(scene(48, 32), format) for format in FORMATS] + [
    encode(scene(520, 512), "PNG"),
    encode(scene(520, 512), "WEBP"),
    encode(scene(256, 192), "JPEG", progressive=True),
    encode(scene(128, 64), "HEIF", tile_size=64),
]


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
    assert (pixels.shape, pixels.dtype) == ((16, 16, 3), np.uint8)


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


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize(("mode", "subsampling"), [("RGB", 0), ("RGB", 1), ("RGB", 2), ("L", 0)])
@pytest.mark.parametrize("restarts", [0, 3])
def test_the_short_cut_for_jpegs_gives_pillows_pixels(progressive, mode, subsampling, restarts):
    options = {"progressive": progressive, "subsampling": subsampling, "restart_marker_blocks": restarts}
    data = encode(textured(403, 301).convert(mode), "JPEG", **options)
    for shrink in (1, 2, 4, 8):
        expected = Image.open(io.BytesIO(data))
        expected.draft(None, (403 // shrink, 301 // shrink))
        assert np.array_equal(jpeg.decode(data, jpeg.read_header(data), shrink), np.atleast_3d(expected))


def test_threads_get_their_own_images_while_others_fail():
    files = [encode(textured(600, 520).rotate(turn), format) for turn in (0, 180) for format in ("PNG", "WEBP")]
    expected = [to_pixels(file, SMALL) for file in files]

    def read(file):
        assert_damaged(file[: len(file) // 2])
        return to_pixels(file, SMALL)

    with ThreadPoolExecutor(4) as threads:
        assert np.array_equal(list(threads.map(read, files * 5)), expected * 5)


def test_a_profile_in_several_segments_is_joined():
    profile = np.random.default_rng(0).bytes(150_000)
    assert jpeg.read_header(encode(scene(), "JPEG", icc_profile=profile)).profile == profile


def test_a_pngs_orientation_may_follow_its_pixels():
    exif = Image.Exif()
    exif[0x0112] = 6
    data = encode(scene(600, 520), exif=exif)
    start = data.index(b"eXIf") - 4
    end = start + 12 + int.from_bytes(data[start : start + 4])
    moved = data[:start] + data[end:-12] + data[start:end] + data[-12:]
    assert_seen_as(moved, scene(600, 520).transpose(Image.Transpose.ROTATE_270))


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP", "GIF"])
@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "LA", "RGBA"])
def test_strips_add_up_to_the_image_that_pillow_decodes_whole(format, mode):
    image = textured(701, 533)
    image.putalpha(scene(701, 533).getchannel(0))
    data = encode(image.convert(mode), format, method=0)
    whole = Image.open(io.BytesIO(data)).convert("RGBA")
    expected = Image.alpha_composite(Image.new("RGBA", whole.size, "white"), whole).convert("RGB")
    assert np.array_equal(read_image(data), expected)
    rule = ResizeRule(height=48, width=48, mode="stretch")
    # libwebp averages before it clips, as libjpeg does, which shows in black and white dots.
    assert distance(to_pixels(data, rule), to_pixels(expected, rule)) <= (1 if format == "WEBP" else 0)
