"""The figures of docs/reliability.md. They depend on an idle machine, so `make soak` runs them and CI does not."""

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


@pytest.fixture
def server_cores():
    """All cores but one, which this process and the generator take: real clients do not use the server's CPU."""
    ours, *others = every = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [ours])
    yield others
    os.sched_setaffinity(0, every)


@pytest.mark.parametrize("factor", [3, 10])
def test_overload(resnet18, real_data, factor, server_cores):
    images = real_data("imagenet-full")
    picture = min(images.glob("*/*")).read_bytes()

    on_its_cores = ["taskset", "-c", ",".join(map(str, server_cores)), sys.executable, "-m", "convserve"]

    def load(*options):
        return json.loads(convserve("load", server.url, "--images", images, "--json", *options).stdout)

    def post():
        return *timed(server.post, "/predict", picture), time.perf_counter()

    with serving(resnet18, command=on_its_cores) as server, ThreadPoolExecutor(32) as background:
        normal_ms = statistics.median(post()[1] for _ in range(9))
        peak = load("--concurrency", 16, "--duration", 8)["good_per_s"]
        flood = background.submit(load, "--rate", factor * peak, "--duration", 15)
        probes, posts = [], []
        while not flood.done():
            probes += [timed(server.get, path) for path in ("/healthz", "/readyz", "/metrics")]
            posts.append(background.submit(post))  # not awaited, or an accepted one would hide when the load ends
            time.sleep(0.15)
        posts = [each.result() for each in posts]
        busy_at = max(moment for status, _, moment in posts if status == 503)
        while post()[1] > 2 * normal_ms:
            assert time.perf_counter() - busy_at < 30
        recovery_s = time.perf_counter() - busy_at  # from the last refusal, which the end of the load follows

    result, slowest_probe = flood.result(), max(milliseconds for _, milliseconds in probes)
    refusals = [milliseconds for status, milliseconds, _ in posts if status == 503]
    # The server answered this test's own images too, while the flood lasted.
    own = sum(status == 200 and busy_at - 15 < moment < busy_at for status, _, moment in posts)
    good_per_s = result["good_per_s"] + own / 15
    print(
        f"\n{factor}x of {peak:.1f}/s: {good_per_s:.1f} good/s ({good_per_s / peak:.0%}), "
        f"good p50 {result['latency_ms']['p50']:.0f} ms, p99 {result['latency_ms']['p99']:.0f} ms, "
        f"median 503 in {statistics.median(refusals):.1f} ms, slowest probe {slowest_probe:.0f} ms, "
        f"normal again after {recovery_s:.2f} s, generator {result['generator']['cpu_share']:.0%} of a core"
    )
    assert result["errors"] == result["timeouts"] == 0
    assert good_per_s >= 0.9 * peak
    assert statistics.median(refusals) < 100
    assert {status for status, _ in probes} == {200}
    assert slowest_probe < 100
    assert recovery_s < 1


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
