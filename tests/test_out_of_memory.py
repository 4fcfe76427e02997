"""A decode stays within its estimate, and a process that runs out of memory does not blame the image."""

import resource
import subprocess
import sys
from pathlib import Path

import pillow_heif
import pytest
from PIL import Image

from kit import encode, plain, scene, serving

ROOM = 150_000_000
# The limit comes after the imports and the model, whose needs differ between machines.
LIMITED_COMMAND = f"""
import resource
from convserve import cli
from convserve.imaging import decode

def limit_then_check(*size):
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + {ROOM}, resource.RLIM_INFINITY))

decode.check_size = limit_then_check
cli.main()
"""
MEASURED_DECODE = """
import re, sys
from convserve.imaging.preprocess import to_pixels
from convserve.model.card import ResizeRule

def status(name):
    return 1024 * int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

def reserve(estimate, seconds):  # called once the library is loaded and the header is read
    global allowed, before
    open("/proc/self/clear_refs", "w").write("5")
    allowed, before = estimate, status("VmRSS")

to_pixels(sys.argv[1], ResizeRule(height=224, width=224, mode=sys.argv[2]), reserve=reserve)
print(status("VmHWM") - before, allowed)
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc and prlimit")


@pytest.fixture(scope="module")
def large():
    """300 MB when decoded, since a TIFF is held at full size."""
    return encode(Image.new("RGB", (10_000, 7_500), "blue"), "TIFF", compression="tiff_adobe_deflate")


def test_the_server_answers_503_and_carries_on(colours, large):
    with serving(colours, "--workers", 1) as server:
        assert server.post("/predict", plain("red")).status == 200
        pages = int(Path(f"/proc/{server.process.pid}/statm").read_text().split()[0])
        limit = pages * resource.getpagesize() + ROOM
        before = resource.prlimit(server.process.pid, resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
        reply = server.post("/predict", large)
        assert (reply.status, reply.json["code"]) == (503, "overloaded")
        assert "out of memory" in reply.json["error"]
        resource.prlimit(server.process.pid, resource.RLIMIT_AS, before)
        assert server.post("/predict", large).json["predictions"][0]["label"] == "blue"


def test_a_command_stops_with_one_line(colours, large, tmp_path):
    (tmp_path / "large.tif").write_bytes(large)
    command = [sys.executable, "-c", LIMITED_COMMAND, "predict", colours, tmp_path / "large.tif"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (1, "error: out of memory; free some, or raise this process's limit\n")


@pytest.mark.parametrize(
    ("format", "mode", "options", "most_mb"),
    [
        ("PNG", "RGBA", {"compress_level": 1}, 40),
        ("WEBP", "RGB", {"method": 0}, 15),
        ("WEBP", "RGBA", {"method": 0, "lossless": True, "quality": 0}, 70),
        ("JPEG", "RGB", {"progressive": True, "subsampling": 0}, 90),
        ("GIF", "L", {"disposal": 2}, 20),
        ("BMP", "RGB", {}, 60),
        ("TIFF", "RGBA", {"compression": "packbits"}, 70),
        ("AVIF", "RGB", {"speed": 10}, 140),
        ("HEIF", "RGB", {"enc_params": {"preset": "ultrafast"}}, 90),
    ],
)
def test_12_megapixels_are_decoded_within_the_estimate(format, mode, options, most_mb, tmp_path):
    pillow_heif.register_heif_opener()
    image = scene().convert("RGBA")
    image.putalpha(scene().getchannel(0))
    image.convert(mode).resize((4000, 3000), Image.NEAREST).save(tmp_path / "large", format, **options)
    assert_decoded_within(most_mb, tmp_path / "large")


def test_a_png_is_never_held_whole(tmp_path):
    Image.new("RGB", (10_000, 7_500), "blue").save(tmp_path / "large.png", compress_level=1)
    assert_decoded_within(90, tmp_path / "large.png")


@pytest.mark.parametrize("size", [(2_000_000, 1), (1, 2_000_000), (16_000, 2)])
@pytest.mark.parametrize("mode", ["stretch", "pad"])
def test_a_thin_image_is_resized_within_the_estimate(size, mode, tmp_path):
    Image.new("RGB", size, "blue").save(tmp_path / "thin.bmp")
    assert_decoded_within(80, tmp_path / "thin.bmp", mode)


def assert_decoded_within(most_mb, path, mode="crop"):
    used, estimate = map(
        int, subprocess.check_output([sys.executable, "-c", MEASURED_DECODE, path, mode], timeout=120).split()
    )
    assert used <= min(estimate, most_mb * 1e6)
