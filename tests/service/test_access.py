import json
import os
import ssl
import subprocess
import sys
import urllib.request

import pytest

from kit import multipart, plain, serving

KEY = "a-secret-key"
PROBES = ["/healthz", "/readyz", "/ping", "/v2/health/live", "/v2/health/ready"]
BEARER = {"Authorization": f"Bearer {KEY}"}
WITH_KEY = os.environ | {"CONVSERVE_API_KEY": KEY + "\n"}  # as a secret file holds it


def test_all_but_the_probes_need_the_key(colours):
    with serving(colours, env=WITH_KEY) as server:
        paths = server.request("GET", "/openapi.json", headers=BEARER).json["paths"]
        routes = [(method.upper(), path.format(name="colours", version=1)) for path in paths for method in paths[path]]
        for method, path in [*routes, ("GET", "/"), ("GET", "/docs"), ("GET", "/openapi.json")]:
            body, refusal = plain("red") if method == "POST" else None, 200 if path in PROBES else 401
            assert server.request(method, path, body, BEARER).status in (200, 400, 409)
            for wrong in ({}, {"Authorization": f"Bearer {KEY}x"}, {"Authorization": f"Basic {KEY}"}):
                assert server.request(method, path, body, wrong).status == refusal
        assert [path for path in paths if "security" not in str(paths[path])] == PROBES


def test_metrics_and_browsers_can_be_let_in(colours):
    options = ["--public-metrics", "--cors-origins", "https://a.example, https://b.example/"]
    with serving(colours, *options, env=WITH_KEY) as server:
        assert (server.get("/metrics").status, server.get("/models").status) == (200, 401)
        for origin, allowed in (("https://b.example", "https://b.example"), ("https://c.example", None)):
            preflight = {"Origin": origin, "Access-Control-Request-Method": "POST"}
            assert (
                server.request("OPTIONS", "/predict", None, preflight).headers["Access-Control-Allow-Origin"] == allowed
            )


def test_browsers_are_not_let_in_by_default(server):
    assert (
        "Access-Control-Allow-Origin"
        not in server.request("GET", "/models", None, {"Origin": "https://a.example"}).headers
    )


@pytest.mark.parametrize("workers", [1, 2])
def test_tls(colours, tmp_path, workers):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    make = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, "-out", cert, "-keyout", key]
    subprocess.run(make, check=True, capture_output=True)
    with serving(colours, "--tls-cert", cert, "--tls-key", key, "--workers", workers) as server:
        with pytest.raises((ConnectionError, OSError)):
            server.get("/healthz")
        trust = ssl.create_default_context(cafile=cert)
        with urllib.request.urlopen(f"https://127.0.0.1:{server.port}/predict", plain("blue"), context=trust) as reply:
            assert json.load(reply)["predictions"][0]["label"] == "blue"


def test_logs_are_json_with_an_id_and_without_what_was_sent(colours, tmp_path):
    with (tmp_path / "log").open("w") as log, serving(colours, "--access-log", env=WITH_KEY, stderr=log) as server:
        body, content_type = multipart(b"private bytes")
        reply = server.request("POST", f"/predict?key={KEY}", body, BEARER | {"Content-Type": content_type})
    text = (tmp_path / "log").read_text()
    (entry,) = map(json.loads, text.splitlines())
    assert (entry["request_id"], entry["route"], entry["status"]) == (reply.headers["X-Request-ID"], "/predict", 415)
    assert KEY not in text
    assert "private" not in text


def test_the_server_listens_on_loopback_and_connects_to_nothing(colours, tmp_path):
    watch = """
import sys
sys.addaudithook(lambda event, args: event in ("socket.connect", "socket.sendto", "socket.bind")
                 and print(event, args[1], file=sys.stderr))
import convserve.__main__
"""
    command = (sys.executable, "-c", watch)
    with (tmp_path / "log").open("w") as log, serving(colours, command=command, stderr=log) as server:
        assert server.post("/predict", json.dumps({"image": f"{server.url}/healthz"})).status == 400
        assert [server.get(path).status for path in ("/report", "/docs", "/metrics")] == [200] * 3
        assert server.metric("convserve_requests_total", route="/healthz") == 0
    assert (tmp_path / "log").read_text() == "socket.bind ('127.0.0.1', 0)\n"


def test_schemathesis_finds_no_fault(colours, tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    options = ["--seed", "1", "--max-examples", "15", "--checks", checks, "--phases", "coverage,fuzzing"]
    with serving(colours) as server:
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json", *options]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        routes = len(server.get("/openapi.json").json["paths"])
    assert done.returncode == 0, done.stdout
    assert f"Tested: {routes}" in done.stdout
