"""Where the server's time went: what its own histograms gained between two readings of `/metrics`."""

import math
from collections import defaultdict
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

STAGES = ("queue", "decode", "inference")
MEMORY = "convserve_process_resident_memory_bytes"

# (metric, stage, bucket's upper bound) -> value. The last two are "" where a metric has no such label.
Reading = dict[tuple[str, str, str], float]


@dataclass(frozen=True)
class Timing:
    """The mean is exact. Of a percentile, only its bucket's upper bound is known; None if it is beyond them all."""

    count: int
    mean_ms: float
    p50_under_ms: float | None
    p99_under_ms: float | None


@dataclass(frozen=True)
class ServerTime:
    stages: dict[str, Timing]  # for each image
    request: Timing | None  # for each request that classifies, refused ones too
    mean_batch: float | None
    memory_growth_mb: float | None


def read_metrics(page: bytes, model: str | None) -> Reading:
    """The samples of `model` (of all, if None), summed over routes. Empty if `page` is not Prometheus text."""
    reading: Reading = defaultdict(float)
    try:
        samples = [sample for family in text_string_to_metric_families(page.decode()) for sample in family.samples]
    except ValueError:
        return {}
    for name, labels, value, *_ in samples:
        classifies = "route" not in labels or labels.get("kind") == "prediction"
        if classifies and model in (None, labels.get("model", model)):
            reading[name, labels.get("stage", ""), labels.get("le", "")] += value
    return dict(reading)


def server_time(before: Reading, after: Reading) -> ServerTime | None:
    """None if the server has no stage histograms, or if counts fell: a restart, or an answer from another replica."""
    gained = {key: value - before.get(key, 0) for key, value in after.items()}
    if not before or any(value < 0 for key, value in gained.items() if key[0].endswith("_bucket")):
        return None
    timings = {stage: _timing(gained, "convserve_stage_duration_seconds", stage) for stage in STAGES}
    if not (stages := {stage: timing for stage, timing in timings.items() if timing}):
        return None
    batches, memory = gained.get(("convserve_batch_size_count", "", "")), gained.get((MEMORY, "", ""))
    return ServerTime(
        stages,
        request=_timing(gained, "convserve_request_duration_seconds"),
        mean_batch=gained["convserve_batch_size_sum", "", ""] / batches if batches else None,
        memory_growth_mb=None if memory is None else memory / 1e6,
    )


def _timing(gained: Reading, metric: str, stage: str = "") -> Timing | None:
    if not (count := gained.get((f"{metric}_count", stage, ""))):
        return None
    buckets = [(float(key[2]), value) for key, value in gained.items() if key[:2] == (f"{metric}_bucket", stage)]
    p50, p99 = (
        min((bound * 1000 for bound, below in buckets if below >= share * count and bound < math.inf), default=None)
        for share in (0.5, 0.99)
    )
    return Timing(int(count), gained[f"{metric}_sum", stage, ""] / count * 1000, p50, p99)
