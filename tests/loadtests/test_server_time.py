import pytest
from prometheus_client import CollectorRegistry, Histogram, generate_latest

from convserve_loadtests.server_time import read_metrics, server_time


def test_only_what_the_model_gained_during_the_run_counts():
    registry = CollectorRegistry()
    options = {"registry": registry, "buckets": [0.01, 0.02, 0.1]}
    stage = Histogram("convserve_stage_duration_seconds", "", ["model", "stage"], **options)
    request = Histogram("convserve_request_duration_seconds", "", ["route", "kind"], **options)
    batch = Histogram("convserve_batch_size", "", ["model"], registry=registry)
    stage.labels("ours", "queue").observe(9)
    before = read_metrics(generate_latest(registry), "ours")
    for seconds in (0.012, 0.034):
        stage.labels("ours", "queue").observe(seconds)
    stage.labels("ours", "inference").observe(3)
    stage.labels("theirs", "queue").observe(5)
    request.labels("/predict", "prediction").observe(0.04)
    request.labels("/models/{name}/predict", "prediction").observe(0.06)
    request.labels("/metrics", "other").observe(7)
    request.labels("/inference.GRPCInferenceService/ServerLive", "probe").observe(7)
    for size in (1, 4):
        batch.labels("ours").observe(size)
    after = read_metrics(generate_latest(registry), "ours")

    server = server_time(before, after)
    queue, inference = server.stages.values()
    assert (queue.count, queue.mean_ms, queue.p50_under_ms, queue.p99_under_ms) == pytest.approx((2, 23, 20, 100))
    assert (inference.mean_ms, inference.p99_under_ms) == (3000, None)  # beyond the last bucket
    assert (server.request.count, server.request.mean_ms, server.mean_batch) == pytest.approx((2, 50, 2.5))
    assert server_time(after, before) is None  # as after a restart
    assert server_time({}, after) is None  # the first reading failed
    assert server_time(after, after) is None
