"""Colour that a file states by code points. The expected values are worked out from the standards."""

import io
import struct

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, PngImagePlugin

from convserve import read_image
from convserve.imaging.preprocess import to_pixels
from convserve.model.card import ResizeRule
from kit import encode

pillow_heif.register_heif_opener()

BT709, BT2020, DISPLAY_P3 = 1, 9, 12
UNSPECIFIED, LINEAR, SRGB, PQ, HLG = 2, 8, 13, 16, 18
# Primaries, transfer, the signal from 0 to 1, and the sRGB that a person sees.
CASES = [
    # BT.2408, table 1: an 18% grey card is 26 nits, at 38% in both PQ and HLG. 26 / 203 is 100 in sRGB.
    (BT2020, PQ, (0.38,) * 3, (100,) * 3),
    (BT2020, HLG, (0.38,) * 3, (100,) * 3),
    # ST 2084: 100 nits are at 50.8%. 100 / 203 is 186 in sRGB.
    (BT2020, PQ, (0.508,) * 3, (186,) * 3),
    # Reference white is at 58% and 75%. It rolls off to 0.875, which is 240, and 1,000 nits roll off to 0.986.
    (BT2020, PQ, (0.58,) * 3, (240,) * 3),
    (BT2020, HLG, (0.75,) * 3, (240,) * 3),
    (BT2020, PQ, (0.752,) * 3, (253,) * 3),
    (BT2020, HLG, (1,) * 3, (253,) * 3),
    (BT2020, PQ, (0,) * 3, (0,) * 3),
    # 100, 50 and 26 nits over 203, through the inverse of BT.2087's matrix, are 0.664, 0.217 and 0.110.
    (BT2020, PQ, (0.508, 0.440, 0.38), (213, 128, 93)),
    # Linear 0.604, 0.319 and 0.133 through the same matrix are 0.806, 0.285 and 0.106.
    (BT2020, SRGB, (0.8, 0.6, 0.4), (232, 145, 91)),
    # CSS Color 4: sRGB's red is color(display-p3 0.9175 0.2003 0.1386).
    (DISPLAY_P3, SRGB, (0.9175, 0.2003, 0.1386), (255, 0, 0)),
    (BT709, LINEAR, (0.2,) * 3, (124,) * 3),
    (BT709, SRGB, (0.8, 0.6, 0.4), (204, 153, 102)),
    (UNSPECIFIED, UNSPECIFIED, (0.8, 0.6, 0.4), (204, 153, 102)),
]


def flat(signal, side=64):
    return Image.new("RGB", (side, side), tuple(round(255 * share) for share in signal))


def png(primaries, transfer, signal, full_range=1, side=64, **options):
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"cICP", bytes([primaries, transfer, 0, full_range]))
    return encode(flat(signal, side), pnginfo=chunks, **options)


def large_png(primaries, transfer, signal):
    return png(primaries, transfer, signal, side=512)


def avif(primaries, transfer, signal):
    data = encode(flat(signal), "AVIF", quality=100, subsampling="4:4:4")
    start = data.index(b"colrnclx") + 8
    return data[:start] + struct.pack(">HH", primaries, transfer) + data[start + 4 :]


def heif(primaries, transfer, signal, **options):
    """With 10 bits, as cameras write HDR."""
    samples = np.full((128, 128, 3), np.rint(np.multiply(signal, 1023)) * 64, "<u2")
    codes = {"color_primaries": primaries, "transfer_characteristics": transfer, "matrix_coefficients": 9}
    file = pillow_heif.from_bytes("RGB;16", (128, 128), samples.tobytes())
    file.save(stream := io.BytesIO(), quality=-1, chroma=444, full_range_flag=1, **codes, **options)
    return stream.getvalue()


def tiled_heif(primaries, transfer, signal):
    return heif(primaries, transfer, signal, tile_size=64)


@pytest.mark.parametrize("write", [png, large_png, avif, heif, tiled_heif])
@pytest.mark.parametrize(("primaries", "transfer", "signal", "expected"), CASES)
def test_code_points_are_converted_to_srgb(write, primaries, transfer, signal, expected):
    data = write(primaries, transfer, signal)
    for pixels in (np.asarray(read_image(data)), to_pixels(data, ResizeRule(height=8, width=8))):
        assert np.abs(pixels - np.array(expected)).max() <= 3  # one step of PQ in 8 bits


def test_highlights_keep_their_order_and_their_hue():
    greys = [read_image(png(BT2020, PQ, (share,) * 3)).getpixel((0, 0))[0] for share in (0.55, 0.58, 0.62, 0.7, 1)]
    assert greys == sorted(set(greys))
    # 1,000, 203 and 26 nits, all scaled by 0.986 / 1,000.
    orange = read_image(png(BT709, PQ, (0.752, 0.58, 0.38))).getpixel((0, 0))
    assert orange == pytest.approx((253, 124, 44), abs=1)


def test_a_png_in_narrow_range_is_stretched():
    assert read_image(png(BT709, SRGB, (16 / 255, 235 / 255, 89 / 255), full_range=0)).getpixel((0, 0)) == (0, 255, 85)


def test_a_pngs_code_points_outrank_its_profile():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    assert read_image(png(BT709, LINEAR, (0.2,) * 3, icc_profile=srgb)).getpixel((0, 0)) == (124,) * 3


def test_a_grey_model_and_an_open_image_get_the_same_conversion():
    image = Image.open(io.BytesIO(heif(BT2020, PQ, (0.38,) * 3)))
    assert to_pixels(image, ResizeRule(height=1, width=1, channels=1)).tolist() == [[[100]]]
