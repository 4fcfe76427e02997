"""However little memory is left, a sound image is decoded or raises MemoryError."""

import subprocess
import sys

import pillow_heif
import pytest
from PIL import Image

from kit import scene

# Each attempt is a fork, so that none finds the heap that an earlier one left.
ATTEMPTS = """
import os, resource, sys
import pillow_heif, PIL.AvifImagePlugin, PIL.WebPImagePlugin, convserve.imaging.vips
from convserve.imaging.preprocess import to_pixels
from convserve.model.card import ResizeRule

for path in sys.argv[1:]:
    for megabytes in (1, 4, 10, 25, 50, 500):
        if os.fork():
            assert os.wait()[1] == 0, (path, megabytes)
            continue
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + megabytes * 10**6, resource.RLIM_INFINITY))
        try:
            outcome = to_pixels(path, ResizeRule(height=8, width=8)).shape
        except Exception as error:
            outcome = "MemoryError" if isinstance(error, MemoryError) else repr(error)
        print(os.path.basename(path), outcome, flush=True)
        os._exit(0)
"""
FILES = {
    "lossy.webp": (1400, {"method": 0}),
    "lossless.webp": (1400, {"method": 0, "lossless": True, "quality": 0}),
    "small.webp": (990, {"method": 0}),
    "progressive.jpg": (1400, {"progressive": True}),
    "large.png": (1400, {"compress_level": 1}),
    "one-strip.tif": (1400, {"compression": "tiff_lzw", "strip_size": 1 << 30}),
    "large.avif": (1400, {"speed": 10}),
    "large.heic": (1000, {"enc_params": {"preset": "ultrafast"}}),
}


@pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc")
def test_no_decoder_calls_a_sound_image_damaged_for_lack_of_memory(tmp_path):
    pillow_heif.register_heif_opener()
    for name, (side, options) in FILES.items():
        scene().resize((side, side), Image.NEAREST).save(tmp_path / name, **options)
    output = subprocess.check_output([sys.executable, "-c", ATTEMPTS, *tmp_path.iterdir()], text=True, timeout=120)
    assert set(output.splitlines()) == {f"{name} {end}" for name in FILES for end in ("MemoryError", (8, 8, 3))}
