"""A process that runs out of memory says so, and does not blame the image."""

import resource
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from kit import encode, plain, serving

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

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc and prlimit")


@pytest.fixture(scope="module")
def large():
    """300 MB when decoded."""
    return encode(Image.new("RGB", (10_000, 7_500), "blue"))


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
    (tmp_path / "large.png").write_bytes(large)
    command = [sys.executable, "-c", LIMITED_COMMAND, "predict", colours, tmp_path / "large.png"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (1, "error: out of memory; free some, or raise this process's limit\n")
