"""Overload, memory and response times. They need an idle machine, so `make soak` runs them and CI does not."""

import collections
import json
import os
import resource
import statistics
import struct
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from PIL import Image

from benchmarks.serving.measures import closed_loop
from benchmarks.serving.servers import Running
from kit import convserve, encode, multipart, plain, scene, serving

pytestmark = pytest.mark.soak

MEMORY_BOUND_MB = 3_500


def timed(call, *arguments):
    """The reply's status, and the milliseconds that it took."""
    start = time.perf_counter()
    return call(*arguments).status, 1000 * (time.perf_counter() - start)


def peak_memory_mb(pid):
    line = next(line for line in Path(f"/proc/{pid}/status").read_text().splitlines() if line.startswith("VmHWM"))
    return int(line.split()[1]) * 1024 / 1e6


@pytest.fixture(scope="class")
def pinned(resnet18):
    """A server on all cores but one, which this process and the generator take: real clients do not use its CPU."""
    ours, *others = every = sorted(os.sched_getaffinity(0))
    on_its_cores = ["taskset", "-c", ",".join(map(str, others)), sys.executable, "-m", "convserve"]
    os.sched_setaffinity(0, [ours])
    with serving(resnet18, command=on_its_cores) as server:
        yield server
    os.sched_setaffinity(0, every)


class TestOverload:
    @pytest.mark.parametrize("timeout_s", [1, 2, 30])
    @pytest.mark.parametrize("factor", [1.2, 3, 10])
    def test_good_answers_stay_near_the_peak(self, pinned, real_data, factor, timeout_s):
        images = real_data("imagenet-full")
        image = min(images.glob("*/*")).read_bytes()

        def load(*options):
            return json.loads(convserve("load", pinned.url, "--images", images, "--json", *options).stdout)

        normal_ms = statistics.median(timed(pinned.post, "/predict", image)[1] for _ in range(9))
        # Just before each flood, as a shared machine's speed drifts.
        peak = load("--concurrency", 16, "--duration", 4)["good_per_s"]
        with ThreadPoolExecutor(1) as background:
            flood = background.submit(load, "--rate", factor * peak, "--duration", 15, "--timeout", timeout_s)
            probes = []
            while not flood.done():
                probes += [timed(pinned.get, path) for path in ("/healthz", "/readyz", "/metrics")]
                time.sleep(0.3)
        after = [timed(pinned.post, "/predict", image) for _ in range(5)]

        result, slowest_probe = flood.result(), max(milliseconds for _, milliseconds in probes)
        share, unanswered = result["good_per_s"] / peak, result["timeouts"] / result["requests"]
        print(
            f"\n{factor}x of {peak:.1f}/s, time-out {timeout_s} s: {share:.0%} good, {unanswered:.1%} unanswered, "
            f"good p50 {result['latency_ms']['p50']:.0f} ms, p99 {result['latency_ms']['p99']:.0f} ms, "
            f"slowest probe {slowest_probe:.0f} ms, generator {result['generator']['cpu_share']:.0%} of a core"
        )
        assert result["errors"] == 0
        assert unanswered <= (0 if timeout_s == 30 else 0.05)
        assert share >= 0.9
        assert {status for status, _ in probes + after} == {200}
        assert slowest_probe < 100
        assert statistics.median(milliseconds for _, milliseconds in after) < 2 * normal_ms

    def test_a_patient_burst_completes_afterwards(self, pinned, real_data):
        image = min(real_data("imagenet-full").glob("*/*")).read_bytes()
        time.sleep(2)
        with ThreadPoolExecutor(256) as clients:
            assert set(clients.map(lambda _: pinned.post("/predict", image).status, range(256))) == {200}


@pytest.mark.parametrize("format", ["PNG", "WEBP"])
def test_large_images_do_not_hold_up_small_ones(colours, format):
    batch = multipart(*[encode(scene().resize((4000, 3000)), format, method=0, compress_level=1)] * 24)
    with serving(colours, "--cores", 1) as server, ThreadPoolExecutor(1) as other:
        large, small = other.submit(server.post, "/predict/batch", *batch), []
        while not large.done():
            small += [timed(server.post, "/predict", plain("red", (32, 32), kind)) for kind in ("JPEG", "PNG")]
            time.sleep(0.05)
    print(f"\nbeside 12-megapixel {format}s, the slowest of {len(small)} small images took {max(small)[1]:.0f} ms")
    assert {large.result().status} | {status for status, _ in small} == {200}
    assert max(small)[1] < 500


def test_limits_refuse_before_the_cost_is_paid(resnet18):
    huge_jpeg = plain("red", (257, 258), "JPEG").replace(
        struct.pack(">HH", 258, 257), struct.pack(">HH", 12_000, 12_000)
    )
    huge_png = encode(Image.new("1", (12_000, 12_000)))
    with serving(resnet18) as server:
        cases = {
            "body": (413, server.request, "POST", "/predict", None, {"Content-Length": "200000000"}),
            "JPEG pixels": (413, server.post, "/predict", huge_jpeg),
            "PNG pixels": (413, server.post, "/predict", huge_png),
            "images": (413, server.post, "/predict/batch", *multipart(*[plain("red")] * 5000)),
            "1x20000": (200, server.post, "/predict", plain("red", (1, 20_000))),
        }
        results = {name: timed(*call) for name, (_, *call) in cases.items()}
    print("\n" + ", ".join(f"{name} {milliseconds:.1f} ms" for name, (_, milliseconds) in results.items()))
    assert [status for status, _ in results.values()] == [status for status, *_ in cases.values()]
    assert max(milliseconds for _, milliseconds in results.values()) < 100


@pytest.mark.parametrize("kind", ["most pixels", "most bytes", "both"])
def test_200_of_the_largest_images_at_once_stay_under_the_memory_bound(resnet18, kind):
    bodies = []
    if kind != "most bytes":
        bodies += [encode(Image.new("RGBA", (12_000, 10_000), (9, 9, 9, 9)), format) for format in ("PNG", "WEBP")]
    if kind != "most pixels":
        bodies += [encode(Image.new("RGB", (6_000, 5_500)), "BMP")]  # 99 MB
    with serving(resnet18, "--workers", 1) as server, ThreadPoolExecutor(200) as clients:
        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (MEMORY_BOUND_MB * 10**6,) * 2)
        replies = clients.map(lambda number: server.post("/predict", bodies[number % len(bodies)]), range(200))
        statuses = collections.Counter(reply.status for reply in replies)
        peak_mb = peak_memory_mb(server.process.pid)
        assert server.post("/predict", bodies[0]).status == 200
    print(f"\n{kind}: {dict(statuses)}, peak {peak_mb:.0f} MB")
    assert set(statuses) == {200, 503}
    assert peak_mb < MEMORY_BOUND_MB


def test_memory_is_flat_over_half_a_million_mixed_requests(colours):
    small = [encode(scene(32 + number, 32), "JPEG") for number in range(20)]
    others = [encode(scene(48, 32), format) for format in ("PNG", "GIF", "BMP", "TIFF", "WEBP")]
    bad = [b"", b"words", small[0][:300], others[0][:60], b'{"image": "?"}']
    mix = [*small, *others, *bad, encode(scene(400, 300), "JPEG")]
    readings = []
    with serving(colours) as server:
        target = Running(f"{server.url}/predict", "raw", server.process.pid)
        while (sent := server.metric("convserve_requests_total", route="/predict")) < 500_000:
            assert len(readings) < 60
            closed_loop(target, mix, connections=32, seconds=10)
            readings.append(server.metric("convserve_process_resident_memory_bytes") / 1e6)
        assert server.metric("convserve_requests_total", status="500") == 0
        before = server.metric("convserve_process_cpu_seconds_total")
        time.sleep(10)
        idle_share = (server.metric("convserve_process_cpu_seconds_total") - before) / 10
    print(f"\n{sent:.0f} requests, resident MB {[round(each, 1) for each in readings]}, then idle at {idle_share:.1%}")
    assert readings[-1] < 1.03 * readings[0]
    assert idle_share < 0.01
