import contextlib
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image

from convserve_service.server.process_count import cores_of, process_count
from convserve_service.settings import Settings
from kit import colour_model, convserve, encode, multipart, plain, serving, wait_for

RED = plain("red")
MANY = multipart(*[RED] * 256)


def workers_of(server):
    pid = server.process.pid
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def is_running(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def test_a_large_request_does_not_starve_a_single_image(slow):
    with serving(slow, "--cores", 1) as server, ThreadPoolExecutor(1) as other:
        large = other.submit(server.post, "/predict/batch", *MANY)
        wait_for(lambda: server.metric("convserve_queue_depth") > 0)
        assert server.post("/predict", RED).status == 200
        assert server.metric("convserve_queue_depth") > 0
        assert len(large.result().json["results"]) == 256


def test_work_for_a_client_that_has_gone_is_dropped(slow):
    with serving(slow, "--cores", 1) as server:
        with server.connect() as connection:
            connection.request("POST", "/predict/batch", MANY[0], {"Content-Type": MANY[1]})
            wait_for(lambda: server.metric("convserve_queue_depth") > 0)
        wait_for(lambda: server.metric("convserve_requests_total", status="499") == 1)
        assert server.metric("convserve_queue_depth") == 0
        assert server.post("/predict", RED).status == 200
        assert server.metric("convserve_batch_size_sum") < 200


def test_overload_is_a_503_and_passes(slow):
    with serving(slow, "--cores", 1, "--queue-timeout-s", 0.1) as server, ThreadPoolExecutor(64) as clients:
        replies = list(clients.map(lambda _: server.post("/predict", RED), range(256)))
        assert {(reply.status, reply.headers["Retry-After"]) for reply in replies} == {(200, None), (503, "1")}
        assert server.post("/predict", RED).status == 200


def test_a_stuck_lane_fails_its_request_and_liveness_until_it_returns(colours):
    long_decode = encode(Image.new("RGBA", (9_000, 9_000)), compress_level=1)
    with serving(colours, "--cores", 1, "--run-timeout-s", 0.1) as server:
        reply = server.post("/predict", long_decode)
        assert (reply.status, server.get("/healthz").status) == (500, 503)
        assert "--run-timeout-s" in reply.json["error"]
        wait_for(lambda: server.get("/healthz").status == 200)


def test_a_light_model_gets_a_process_a_core_with_connections_spread_evenly(colours):
    with serving(colours, "--cores", 3) as server, contextlib.ExitStack() as stack:
        workers = workers_of(server)
        before = [len(list(Path(f"/proc/{pid}/fd").iterdir())) for pid in workers]
        for _ in range(12):
            connection = stack.enter_context(server.connect())
            connection.request("GET", "/healthz")
            connection.getresponse().read()
        gains = [len(list(Path(f"/proc/{pid}/fd").iterdir())) - had for pid, had in zip(workers, before, strict=True)]
        assert len(gains) == 3
        assert min(gains) == max(gains) >= 4


def test_a_dead_worker_is_replaced_and_its_counts_are_kept(colours):
    with serving(colours, "--workers", 2) as server:
        for _ in range(6):
            server.post("/predict", RED)
        victim, _ = workers_of(server)
        os.kill(victim, signal.SIGKILL)
        wait_for(lambda: len(set(workers_of(server)) - {victim}) == 2)
        assert [server.post("/predict", RED).status for _ in range(6)] == [200] * 6
        assert server.metric("convserve_requests_total", route="/predict") == 12


def test_a_worker_is_only_replaced_by_one_with_the_same_models(tmp_path):
    model = colour_model(tmp_path / "m.onnx")
    with (tmp_path / "log").open("w") as log, serving(model, "--workers", 2, stderr=log) as server:
        original = model.rename(tmp_path / "original")
        colour_model(model, ["another", "model", "altogether"])
        os.kill(workers_of(server)[0], signal.SIGKILL)
        wait_for(lambda: "has changed since" in (tmp_path / "log").read_text())
        assert {server.post("/predict", RED).json["predictions"][0]["label"] for _ in range(6)} == {"red"}
        original.replace(model)
        wait_for(lambda: server.metric("convserve_lanes") >= 2 and len(workers_of(server)) == 2)


def test_a_replacement_that_dies_while_starting_is_replaced_in_turn(slow, tmp_path):
    dies_once = f"""
import os
from convserve_service.server import supervisor, worker
supervisor.RETRY_S, run = 0.1, worker.Worker.run
def die_if_asked(*arguments):
    if os.path.exists({str(tmp_path / "die")!r}):
        os.remove({str(tmp_path / "die")!r})
        os.kill(os.getpid(), 9)
    run(*arguments)
worker.Worker.run = die_if_asked
import convserve.__main__
"""
    with serving(slow, "--cores", 2, command=(sys.executable, "-c", dies_once)) as server:
        (only,) = workers_of(server)
        (tmp_path / "die").touch()
        os.kill(only, signal.SIGKILL)
        wait_for(lambda: not (tmp_path / "die").exists())
        assert server.post("/predict", RED).status == 200


def test_a_frozen_worker_is_killed_and_replaced(colours):
    impatient = """
from convserve_service.server import supervisor
supervisor.LEAST_FROZEN_S = 2
import convserve.__main__
"""
    with serving(colours, "--workers", 2, "--run-timeout-s", 2, command=(sys.executable, "-c", impatient)) as server:
        frozen, _ = workers_of(server)
        os.kill(frozen, signal.SIGSTOP)
        wait_for(lambda: not is_running(frozen) and len(set(workers_of(server)) - {frozen}) == 2)
        assert [server.post("/predict", RED).status for _ in range(4)] == [200] * 4


@pytest.mark.parametrize("workers", [1, 2])
def test_one_ctrl_c_waits_for_a_request_and_a_second_does_not(colours, workers):
    with (
        serving(colours, "--cores", workers, "--workers", workers, start_new_session=True) as server,
        server.connect() as idle,
        socket.create_connection(("127.0.0.1", server.port)) as unfinished,
    ):
        idle.request("GET", "/healthz")
        idle.getresponse().read()
        unfinished.sendall(b"POST /predict HTTP/1.1\r\nContent-Length: 99999\r\n\r\n" + bytes(50_000))
        wait_for(lambda: server.metric("convserve_upload_bytes") == 50_000)
        children = workers_of(server)
        os.killpg(server.process.pid, signal.SIGINT)  # as a terminal does
        assert (idle.sock.recv(1), server.process.poll()) == (b"", None)
        os.killpg(server.process.pid, signal.SIGINT)
        assert server.process.wait(30) == 130
        assert not any(map(is_running, children))


def test_a_server_that_has_no_worker_left_ends(tmp_path):
    with serving(colour_model(tmp_path / "m.onnx"), "--workers", 2) as server:
        (tmp_path / "m.onnx").unlink()
        for worker in workers_of(server):
            os.kill(worker, signal.SIGKILL)
        assert server.process.wait(30) == 1


@pytest.mark.parametrize(
    ("model_ms", "device", "cores", "shares"),
    [
        ([0.02], "cpu", 4, [1, 1, 1, 1]),
        ([14], "cpu", 2, [2]),
        ([0.02, 14], "cpu", 2, [2]),
        ([1.5], "cpu", 2, [2]),
        ([1.5], "cpu", 8, [2, 2, 2, 2]),
        ([14], "cpu", 33, [17, 16]),
        ([0.02], "cuda", 4, [4]),
    ],
)
def test_the_process_count_follows_the_slowest_model_and_the_cores(model_ms, device, cores, shares):
    count = process_count([SimpleNamespace(device=device, seconds_per_image=ms / 1e3) for ms in model_ms], cores, None)
    assert [cores_of(worker, count, cores) for worker in range(count)] == shares


def test_the_first_lines_name_the_engine_and_carry_the_classifiers_notes(colours):
    with_a_note = """
from convserve.runtime import classifier
choose = classifier.choose_backend
import dataclasses
classifier.choose_backend = lambda *given, **more: dataclasses.replace(choose(*given, **more), notes=("Mind this.",))
import convserve.__main__
"""
    with serving(
        colours, "--engine", "onnxruntime", "--cores", 2, command=(sys.executable, "-c", with_a_note)
    ) as server:
        models, _, note = (server.process.stdout.readline().strip() for _ in range(3))
    assert models == "Models: colours 1 (cpu, onnxruntime, fp32). Processes: 2. Lanes in each: 1."
    assert note == "Note: Mind this."


def test_workers_do_not_outlive_a_killed_supervisor(colours):
    with serving(colours, "--workers", 2) as server:
        workers = workers_of(server)
        server.process.kill()
        wait_for(lambda: not any(map(is_running, workers)))


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_ends_readiness_answers_what_was_accepted_and_leaves_no_process(slow, workers):
    with serving(slow, "--cores", workers, "--workers", workers) as server, ThreadPoolExecutor(1) as other:
        children = workers_of(server)
        accepted = other.submit(server.post, "/predict/batch", *MANY)
        wait_for(lambda: server.metric("convserve_queue_depth") > 0)
        server.process.terminate()
        wait_for(lambda: server.get("/readyz").status == 503)
        assert [result["predictions"][0]["label"] for result in accepted.result().json["results"]] == ["red"] * 256
        assert server.process.wait(30) == 0
        assert not any(map(is_running, children))


def test_what_stops_start_up_is_one_clear_line(colours, tmp_path):
    (tmp_path / "corrupt.onnx").write_bytes(colours.read_bytes()[:100])
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cases = [
            ([tmp_path / "corrupt.onnx"], {}, "not a usable ONNX model"),
            ([colour_model(tmp_path / "nan.onnx", logit_scale=float("nan"))], {}, "not a finite number"),
            ([colours, colours], {}, "both be served as 'colours'"),
            (["--port", taken.getsockname()[1]], {}, "Address already in use"),
            (["--device", "cuda"], {"CUDA_VISIBLE_DEVICES": ""}, "device cuda was asked for"),
            (["--workers", 2, "--tls-cert", colours], {}, "PEM certificate"),
            (["--max-body-mb", -1], {}, "--max-body-mb is -1"),
            (["--tls-cert", colours], {}, "PEM certificate"),
            ([], {"CONVSERVE_ACCESS_LOG": "perhaps"}, "CONVSERVE_ACCESS_LOG is 'perhaps'"),
            ([], {"CONVSERVE_API_KEY": ""}, "CONVSERVE_API_KEY is not valid"),
        ]
        for arguments, variables, cause in cases:
            environment = os.environ | {"CONVSERVE_PORT": "0"} | variables
            (line,) = convserve("serve", *arguments, env=environment, status=1).stderr.splitlines()
            assert line.startswith("error: ")
            assert cause in line


def test_the_bundled_model_serves_and_the_printed_curl_line_works():
    with serving() as server:
        line = [server.process.stdout.readline() for _ in range(2)][-1].partition("Try: ")[2]
        assert '"label":"ship"' in subprocess.check_output(line, shell=True, text=True).partition("},")[0]


def test_the_variable_that_kubernetes_sets_for_a_service_is_not_taken_for_the_port(monkeypatch):
    monkeypatch.setenv("CONVSERVE_PORT", "tcp://10.96.0.7:80")
    assert Settings.checked().port == 8000
