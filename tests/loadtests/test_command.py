import json
import os
import pty
import signal
import subprocess
import sys
import threading
from html.parser import HTMLParser

import pytest
from aiohttp import web

from convserve_loadtests.html_report import write_page
from kit import convserve, serving


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def server(colours):
    with serving(colours) as server:
        yield server


def test_json_and_page_from_a_real_server(server, images, tmp_path):
    options = ["--rate", 60, "--duration", 1, "--require", "top1=100%", "--json", "--html", tmp_path / "load.html"]
    report = json.loads(convserve("load", server.url, "--images", images, *options).stdout)
    assert (report["requests"], report["good"], report["top1"], report["passed"]) == (60, 60, 1, True)
    assert 0 < report["good_per_s"] <= report["offered_per_s"] == 60
    assert list(report["latency_ms"]) == ["mean", "p50", "p90", "p95", "p99", "p99.9", "max"]
    stages = report["server"]["stages"]
    assert {name: stage["count"] for name, stage in stages.items()} == {"queue": 60, "decode": 60, "inference": 60}
    assert 0 < stages["inference"]["mean_ms"] < report["latency_ms"]["mean"]
    assert report["server"]["request"]["count"] == 60
    assert report["server"]["mean_batch"] >= 1
    page = Page(tmp_path / "load.html")
    assert page.tags.count("svg") == 4
    assert "Where the time went" in page.text


@pytest.mark.parametrize("protocol", ["multipart", "json"])
def test_a_real_server_understands_the_other_encodings(server, load_in_real_time, protocol):
    summary = load_in_real_time(server.url, protocol=protocol, rate=60).summary
    assert (summary.good, summary.top1) == (12, 1)


def test_a_broken_threshold_sets_the_exit_code(live_stub, images):
    options = ["--duration", 0.2, "--require", "good_per_s=1000", "--require", "failed=0%"]
    lines = convserve("load", live_stub.url, "--images", images, *options, status=3).stdout.splitlines()
    rows = [line.split()[:2] for line in lines]
    assert ["good_per_s=1000", "FAILED"] in rows
    assert ["failed=0%", "passed"] in rows
    assert ["good", "4"] in rows  # an open loop at 20 a second is the default


def test_the_page_replaces_an_earlier_page_and_no_other_file(live_stub, images, colours, tmp_path):
    line, model = ["load", live_stub.url, "--images", images, "--duration", 0.1, "--html"], tmp_path / "mine.onnx"
    model.write_bytes(colours.read_bytes())
    assert "not a convserve page" in convserve(*line, model, status=1).stderr
    assert (model.read_bytes(), live_stub.posts) == (colours.read_bytes(), [])
    for seed in (0, 1):
        convserve(*line, tmp_path / "load.html", "--seed", seed)


def test_a_search_that_finds_no_rate_still_prints_its_json(live_stub, images):
    options = ["--slo", "p99=0.001ms", "--rate", 50, "--duration", 0.2, "--trials", 2, "--json"]
    search = json.loads(convserve("load", live_stub.url, "--images", images, *options, status=3).stdout)["slo"]
    assert (search["rate"], [trial["rate"] for trial in search["trials"]]) == (None, [50, 40])


def test_ctrl_c_reports_what_ran(live_stub, images):
    under_way = threading.Event()

    async def watch(number):
        if number == 5:
            under_way.set()

    live_stub.answer = watch
    line = [sys.executable, "-m", "convserve", "load", live_stub.url, "--images", images, "--duration", "60", "--json"]
    with subprocess.Popen(line, stdout=subprocess.PIPE) as process:
        assert under_way.wait(60)
        process.send_signal(signal.SIGINT)
        report = json.load(process.stdout)
    assert (process.returncode, report["interrupted"]) == (130, True)
    assert 5 <= report["good"] == report["requests"] < 1200


def test_progress_shows_on_a_terminal(stub, load, monkeypatch):
    screen, terminal = pty.openpty()
    monkeypatch.setenv("TERM", "xterm")
    with os.fdopen(terminal, "w") as stderr, os.fdopen(screen, "rb", 0) as shown, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stderr)
        load(stub.url, duration_s=0.6)
        print("the end", file=stderr, flush=True)
        text = b""
        while b"the end" not in text:
            text += shown.read(4096)
    assert b"/0.6 s:" in text
    assert b"in flight, 0 refused" in text


def test_help_loads_nothing_heavy():
    code = "import sys, convserve_loadtests.command; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"numpy", "aiohttp", "pydantic", "matplotlib"} & set(loaded)


@pytest.mark.parametrize("options", [{"shape": "soak"}, {"slo": ["p99=5s"], "trials": 2}])
def test_the_page_stands_alone_and_keeps_text_as_text_even_with_no_good_answer(stub, load, tmp_path, options):
    async def refuse(number):
        return web.Response(status=503)

    name = "<script>alert(1)</script> $x^$ &amp;"
    stub.answer = refuse
    stub.pages["/models"] = lambda: web.json_response({"default": name, "models": [{"name": name, "labels": ["a"]}]})
    image = tmp_path / "<img src=x>.png"
    image.write_bytes(b"image")
    write_page(load(stub.url, images=image, rate=50, **options), tmp_path / "load.html")
    page = Page(tmp_path / "load.html")
    assert name in page.text
    assert image.name in page.text
    assert page.tags.count("svg") == 3
    assert not {"script", "img", "link"} & set(page.tags)
    assert all(link.startswith("#") for link in page.links)
