import pytest
from aiohttp import web

from convserve.errors import ConvserveError
from convserve_loadtests.settings import LoadSettings
from convserve_loadtests.thresholds import latency_bound


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"url": "localhost:8000"}, "not an HTTP address"),
        ({"url": "http://127.0.0.1:99999"}, "not an HTTP address"),
        ({"url": "http://"}, "not an HTTP address"),
        ({"rate": 0}, "--rate is 0: input should be greater than 0"),
        ({"rate": float("nan")}, "--rate is nan"),
        ({"duration_s": float("inf")}, "--duration is inf"),
        ({"max_connections": 0}, "--max-connections is 0"),
        ({"rate": 5, "concurrency": 5}, "give one of them"),
        ({"rate": 50_000, "duration_s": 3600}, "plan 180,000,000 requests"),
        ({"slo": ["p99=1s"], "shape": "ramp"}, "steady rates"),
        ({"slo": ["p99=200"]}, "not a latency bound"),
        ({"slo": ["p101=1s"]}, "not a latency bound"),
        ({"slo": ["p99=20s"]}, "raise --timeout"),
        ({"require": ["top1=0.8"]}, "not a threshold"),
        ({"require": ["failed=101%"]}, "not a threshold"),
        ({"header": ["X-Key: a\r\nb"]}, "not of the form"),
        ({"header": ["content-length: 1"]}, "drop that --header"),
    ],
)
def test_bad_settings_get_one_clear_line(options, message):
    with pytest.raises(ConvserveError, match=message) as caught:
        LoadSettings.checked(**{"url": "http://127.0.0.1:8000", "images": ".", "duration_s": 1, **options})
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "requests", "allowed"), [("p99=1s", 99, 0), ("p99=1s", 100, 1), ("p99.9=1s", 1000, 1), ("p90=1s", 10, 1)]
)
def test_allowed_misses_suffer_no_rounding(text, requests, allowed):
    assert latency_bound(text).allowed_misses(requests) == allowed


def test_each_threshold_is_judged_at_its_edge(stub, load, tmp_path):
    async def fail_some(number):
        return web.Response(status=503 if number < 3 else 500) if 0 < number <= 3 else None

    stub.answer, stub.delay_s = fail_some, 0.002
    (tmp_path / "labels.txt").write_text("other\nred\ngreen\nblue\n")
    holding = ["p85=3.1ms", "refused=10%", "errors=5%", "failed=15%", "timeouts=0%", "top1=0%", "good_per_s=85"]
    broken = ["p86=5s", "p1=1.9ms", "refused=9%", "errors=4.9%", "failed=14%", "top1=1%", "good_per_s=85.1"]
    report = load(stub.url, rate=100, require=holding + broken, labels=tmp_path / "labels.txt")
    assert [verdict.threshold for verdict in report.thresholds if verdict.passed] == holding
    assert not report.passed
