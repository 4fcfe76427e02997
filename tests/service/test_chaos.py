"""Every bad client at once, beside good ones, in 1 GB. CHAOS_SECONDS shortens the five minutes of each mode."""

import base64
import collections
import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from PIL import Image

from kit import colour_model, encode, multipart, plain, scene, serving
from service.protocols.test_grpc import outcome, request
from service.test_faults import workers_of
from service.test_large_answers import wide_model
from service.test_soak import peak_memory_mb

pytestmark = pytest.mark.soak

SECONDS = float(os.environ.get("CHAOS_SECONDS", 300))
CAP_MB = 1000
FEW_FILES = ("prlimit", "--nofile=1024", sys.executable, "-m", "convserve")
ANSWER_S, PROMPT_S = 5, 1  # the queue time-out; and Kubernetes' default time-out for a probe
SMALL, WEB = plain("red", (32, 32), "JPEG"), encode(scene(500, 375), "JPEG", quality=100)


@pytest.fixture(scope="module")
def bodies(tmp_path_factory):
    bitmap = plain("red", (1500, 1500), "BMP")  # 7 MB
    files = {
        "web": WEB,
        "pngs": multipart(*[plain("red", (4000, 3000))] * 128)[0],
        "webps": multipart(*[encode(Image.new("RGB", (8000, 6000)), "WEBP", method=0)] * 32)[0],
        "vast": encode(Image.new("RGBA", (10_000, 7_500), (9, 9, 9, 9)), "WEBP", lossless=True, method=0, quality=0),
        "json": json.dumps({"image": base64.b64encode(bitmap).decode()}).encode(),
        "thumbnails": multipart(*[SMALL] * 256)[0],
        "few thumbnails": multipart(*[SMALL] * 16)[0],
        "grpc": request(bitmap, model="light"),
    }
    folder = tmp_path_factory.mktemp("bodies")
    for name, body in files.items():
        (folder / name).write_bytes(body)
    return folder


def memory_mb(pids):
    """What each process holds of its own, and the libraries' pages once. Pages shared by a fork count twice."""
    pages = [[int(count) for count in Path(f"/proc/{pid}/statm").read_text().split()[1:3]] for pid in pids]
    return (sum(resident - shared for resident, shared in pages) + max(shared for _, shared in pages)) * 4096 / 1e6


def enforce_cap(server, pids, stop):
    """Gives the peak. Past the cap the server is killed, as it would be in a container.

    RLIMIT_DATA will not do. It counts pages that are never touched, and libwebp alone reserves 600 MB of those.
    """
    peak_mb = 0
    while not stop.wait(0.01):
        if (peak_mb := max(peak_mb, memory_mb(pids))) > CAP_MB:
            server.process.kill()
            break
    return peak_mb


def timed(name, call):
    start = time.perf_counter()
    try:
        status = call()
    except OSError as error:
        status = type(error).__name__
    return name, {"OK": 200, "RESOURCE_EXHAUSTED": 503}.get(status, status), time.perf_counter() - start


@pytest.mark.parametrize("workers", [1, 2])
def test_chaos(resnet18, bodies, tmp_path, workers):
    (heavy := tmp_path / "heavy.onnx").symlink_to(resnet18)
    models = heavy, colour_model(tmp_path / "light.onnx"), wide_model(tmp_path / "wide.onnx", 21_000)
    options = "--memory-mb", CAP_MB, "--cores", 2, "--workers", workers, "--grpc-port", 0
    calls, bad, settled_mb, stop = [], collections.defaultdict(collections.Counter), [], threading.Event()
    with (
        (tmp_path / "log").open("w") as log,
        serving(*models, *options, command=FEW_FILES, stderr=log) as server,
        grpc.insecure_channel(server.grpc_address) as channel,
        ThreadPoolExecutor(64) as threads,
    ):
        good = {
            "small": lambda: server.post("/models/light/predict", SMALL).status,
            "web": lambda: server.post("/models/light/predict", WEB).status,
            "overloaded": lambda: server.post("/models/heavy/predict", WEB).status,
            "gRPC": lambda: outcome(channel, request(WEB, model="light")),
            "liveness": lambda: server.get("/healthz").status,
            "readiness": lambda: server.get("/readyz").status,
        }
        pids = [server.process.pid, *workers_of(server)]
        peak = threads.submit(enforce_cap, server, pids, stop)
        try:
            for share in (0.2, 0.8):  # the first round brings memory to its working level
                arguments = (
                    Path(__file__).with_name("chaos.py"),
                    server.port,
                    server.grpc_address,
                    bodies,
                    share * SECONDS,
                )
                with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE) as chaos:
                    while chaos.poll() is None:
                        calls += [threads.submit(timed, *client) for client in good.items()]
                        time.sleep(0.2)
                    for name, counts in json.load(chaos.stdout).items():
                        bad[name].update(counts)
                time.sleep(5)
                settled_mb.append(memory_mb(pids))
        finally:
            stop.set()
        highest_mb = max(map(peak_memory_mb, pids))  # the kernel's own record, which misses no moment
        held = [server.metric(f"convserve_{name}") for name in ("upload_bytes", "decode_bytes", "queue_depth")]
        failures, same_workers = server.metric("convserve_requests_total", status="500"), workers_of(server) == pids[1:]

    results = [call.result() for call in calls]
    print(
        f"\n{workers} process(es): peak {peak.result():.0f} MB, settled at {settled_mb[0]:.0f} then {settled_mb[1]:.0f}"
    )
    for client in good:
        statuses, seconds = zip(*[result[1:] for result in results if result[0] == client], strict=True)
        slow_s = sorted(seconds)[int(0.99 * len(seconds))]
        print(f"  {client}: {dict(collections.Counter(statuses))}, p99 {slow_s:.2f} s, slowest {max(seconds):.2f} s")
    print(*(f"  {name}: {dict(counts)}" for name, counts in bad.items()), sep="\n")

    probes = [result[1:] for result in results if result[0] in ("liveness", "readiness")]
    requests = [result for result in results if result[0] not in ("liveness", "readiness")]
    served = [seconds <= {200: ANSWER_S, 503: PROMPT_S}.get(status, -1) for _, status, seconds in requests]
    answered = [status == 200 for name, status, _ in requests if name != "overloaded"]
    assert all(status == 200 and seconds < PROMPT_S for status, seconds in probes)
    assert sum(served) >= 0.99 * len(served)
    assert sum(answered) >= 0.95 * len(answered)
    assert set(bad["refused_early"]) == {"404"}
    assert max(peak.result(), highest_mb) < CAP_MB
    assert settled_mb[1] < 1.1 * settled_mb[0]
    assert (held, failures, same_workers) == ([0, 0, 0], 0, True)
    assert '"level": "error"' not in (tmp_path / "log").read_text()
