import io
import os
import types

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from timm.data.transforms_factory import transforms_imagenet_eval

from convserve import read_image
from convserve.errors import ImageError
from convserve.imaging import preprocess, resize
from convserve.imaging.preprocess import to_pixels
from convserve.model.card import ResizeRule
from kit import encode, scene


@pytest.fixture(params=["cykooz", "pillow"])
def each_resizer(request, monkeypatch):
    """Linux on ARM has only the second."""
    monkeypatch.setattr(resize, "HAS_CYKOOZ", resize.HAS_CYKOOZ and request.param == "cykooz")


def noise(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(64, 192, (height, width, 3), np.uint8))


@pytest.mark.parametrize("size", [(100, 75), (75, 100), (64, 73), (41, 40), (20, 31), (32, 32)])
@pytest.mark.parametrize(("mode", "fraction"), [("crop", 0.875), ("crop", 1.0), ("stretch", 1.0), ("stretch", 0.9)])
@pytest.mark.parametrize("filter", ["bilinear", "bicubic", "lanczos"])
def test_pixels_are_those_of_timms_own_transform(size, mode, fraction, filter, each_resizer):
    crop_mode = {"crop": "center", "stretch": "squash"}[mode]
    theirs = transforms_imagenet_eval(32, fraction, crop_mode, interpolation=filter, use_prefetcher=True)
    rule = ResizeRule(height=32, width=32, mode=mode, crop_fraction=fraction, filter=filter)
    expected = np.asarray(theirs(noise(*size))).transpose(1, 2, 0)
    assert np.abs(to_pixels(encode(noise(*size)), rule) - expected.astype(int)).max() <= 2


@pytest.mark.parametrize(
    ("size", "inner", "corner"),
    [
        ((60, 20), (33, 11), (0, 6)),
        ((20, 60), (8, 24), (12, 0)),
        ((11, 8), (33, 24), (0, 0)),
        ((999, 1), (33, 1), (0, 11)),
    ],
)
def test_padding_keeps_the_whole_image_in_the_middle_of_grey(size, inner, corner, each_resizer):
    expected = Image.new("RGB", (33, 24), (128, 128, 128))
    expected.paste(noise(*size).resize(inner, Image.BICUBIC), corner)
    padded = to_pixels(noise(*size), ResizeRule(height=24, width=33, mode="pad"))
    assert np.abs(padded - np.asarray(expected, int)).max() <= 1


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize(("mode", "fraction"), [("crop", 0.8), ("pad", 1.0), ("pad", 0.9)])
def test_a_turned_image_lies_where_the_upright_one_does(orientation, mode, fraction):
    stored = noise(61, 44)
    stored.getexif()[0x0112] = orientation
    rule = ResizeRule(height=24, width=30, mode=mode, crop_fraction=fraction)
    turned = to_pixels(encode(stored, exif=stored.getexif().tobytes()), rule)
    assert np.abs(turned - to_pixels(ImageOps.exif_transpose(stored), rule).astype(int)).max() <= 1


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_fine_detail_averages_out_instead_of_aliasing(format):
    checkerboard = (255 * (np.indices((1000, 1000)).sum(axis=0) % 2)).astype(np.uint8)
    pixels = to_pixels(encode(checkerboard, format), ResizeRule(height=224, width=224))
    assert np.abs(pixels - 127.5).max() <= 1.5


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    size=st.tuples(st.integers(1, 300), st.integers(1, 300)) | st.sampled_from([(1, 20_000), (20_000, 1)]),
    target=st.tuples(st.integers(1, 40), st.integers(1, 40)),
    mode=st.sampled_from(["crop", "stretch", "pad"]),
    fraction=st.sampled_from([1.0, 0.95, 0.875, 0.5]),
    channels=st.sampled_from([1, 3]),
    format=st.sampled_from(["JPEG", "PNG"]),
)
def test_any_size_fits_any_rule(size, target, mode, fraction, channels, format, each_resizer):
    rule = ResizeRule(height=target[0], width=target[1], mode=mode, crop_fraction=fraction, channels=channels)
    pixels = to_pixels(encode(Image.new("RGB", size, (90, 90, 90)), format), rule)
    assert (pixels.shape, pixels.dtype) == (rule.shape, np.uint8)
    assert np.abs((pixels[pixels != 128] if mode == "pad" else pixels).astype(int) - 90).max() <= 1


@pytest.mark.parametrize("size", [(105, 95), (147, 133), (150, 79), (95, 105)])
@pytest.mark.parametrize("orientation", [1, 2])
def test_enlarging_reads_nothing_outside_the_image(size, orientation):
    """At these sizes the first or last column falls exactly on a source pixel, which crashed the process."""
    stored = noise(*size)
    stored.getexif()[0x0112] = orientation
    theirs = transforms_imagenet_eval(224, 0.95, interpolation="bicubic", use_prefetcher=True)
    expected = np.asarray(theirs(ImageOps.exif_transpose(stored))).transpose(1, 2, 0)
    rule = ResizeRule(height=224, width=224, crop_fraction=0.95)
    assert np.abs(to_pixels(encode(stored, exif=stored.getexif().tobytes()), rule) - expected.astype(int)).max() <= 2


@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 0, 2)])
def test_a_very_long_image_is_stretched_as_pillow_does_it(axes):
    strip = Image.fromarray(np.asarray(noise(20, 3).resize((50_001, 3), Image.BICUBIC)).transpose(axes))
    stretched = to_pixels(strip, ResizeRule(height=32, width=32, mode="stretch"))
    assert np.abs(stretched - np.asarray(strip.resize((32, 32), Image.BICUBIC), int)).max() <= 2


def test_a_camera_jpeg_is_expected_to_take_less_time_than_the_same_png():
    seconds, image = [], scene().resize((4000, 3000), Image.NEAREST)
    for file in (encode(image, "JPEG"), encode(image, "PNG", compress_level=1)):
        to_pixels(file, ResizeRule(height=224, width=224), reserve=lambda _, estimate: seconds.append(estimate))
    jpeg, png = seconds
    assert 0 < jpeg < 0.06 < png


def test_every_kind_of_source_gives_the_same_pixels(tmp_path):
    rule, path = ResizeRule(height=20, width=20), tmp_path / "scene.png"
    scene().save(path)
    expected = to_pixels(path.read_bytes(), rule)
    for source in (path, str(path), scene(), np.asarray(scene()), np.asarray(scene().convert("RGBA"))):
        assert np.array_equal(to_pixels(source, rule), expected)

    data, written, (out, into) = path.read_bytes(), io.BytesIO(), os.pipe()
    written.write(data)
    os.write(into, data)
    os.close(into)
    with path.open("rb") as file, os.fdopen(out, "rb") as pipe:
        only_reads = types.SimpleNamespace(read=lambda: data)
        for source in (bytearray(data), memoryview(data), file, file, written, pipe, only_reads):
            assert np.array_equal(to_pixels(source, rule), expected)


def test_a_file_that_is_wrongly_opened_is_not_called_damaged(tmp_path):
    rule, path = ResizeRule(height=20, width=20), tmp_path / "scene.png"
    scene().save(path)
    with path.open() as text, pytest.raises(TypeError, match="'rb'"):
        to_pixels(text, rule)
    with path.open("rb") as closed:
        pass
    with pytest.raises(ImageError, match=r"cannot be read: .*closed file"):
        to_pixels(closed, rule)


@pytest.mark.parametrize(
    "text", [b"BM", b"BMW,Audi,Volvo\n1,2,3\n", b"GIF89a is a format", b"II* notes", b"RIFF to WEBP, how?", b"[1]"]
)
def test_text_that_starts_like_an_image_is_not_one(text):
    with pytest.raises(ImageError, match="not an image"):
        to_pixels(text, ResizeRule(height=8, width=8))


@pytest.mark.parametrize("pixels", [np.zeros((8, 8, 3), np.float32), np.zeros((3, 8, 8), np.uint8)])
def test_arrays_that_could_be_misread_are_refused(pixels):
    with pytest.raises(ImageError, match="must be uint8"):
        to_pixels(pixels, ResizeRule(height=8, width=8))


@pytest.mark.real_data
@pytest.mark.parametrize(
    "options",
    [
        {"format": "JPEG", "quality": 90},
        {"format": "JPEG", "quality": 90, "progressive": True},
        {"format": "PNG", "compress_level": 0},
        {"format": "WEBP", "method": 0},
    ],
    ids=["JPEG", "progressive", "PNG", "WebP"],
)
def test_camera_photos_are_half_a_grey_level_from_a_full_decode(real_data, options, monkeypatch):
    rule = ResizeRule(height=224, width=224, crop_fraction=0.95)
    files = [encode(read_image(path.read_bytes()), **options) for path in real_data("photos").glob("*.jpg")]
    shrunk = np.array([to_pixels(file, rule) for file in files], int)
    monkeypatch.setattr(preprocess, "HEADROOM", 100)
    assert len(files) == 6
    assert np.abs(shrunk - [to_pixels(file, rule) for file in files]).mean() < 0.6


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("orientation", [None, 6])
def test_a_jpeg_that_has_the_models_size_gives_what_a_person_sees(mode, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation or 1
    data = encode(scene(32, 32).convert(mode), "JPEG", **({"exif": exif} if orientation else {}))
    rule = ResizeRule(height=32, width=32)
    assert np.array_equal(to_pixels(data, rule), read_image(data))
    with pytest.raises(ImageError, match="truncated or damaged"):
        to_pixels(data[:-40], rule)
    with pytest.raises(ImageError, match="--max-megapixels"):
        to_pixels(data, rule, max_megapixels=0.001)
