"""What is measured of each model: where its time goes, and whether its answers still look as they should."""

from collections.abc import Iterable, Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from convserve.decisions.rule import DECISIONS
from convserve.errors import ImageError
from convserve.runtime.answer import Answer
from convserve.runtime.classifier import Classifier
from convserve.runtime.outputs import Want
from convserve_service.telemetry.histogram import SECONDS, Histogram
from convserve_service.telemetry.shared_counters import SharedCounters

BATCH_SIZES = (1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0)
CONFIDENCES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 1.0)
STAGES = ("queue", "decode", "inference")
REASONS = ("empty_image", "damaged_image", "unsupported_image", "image_too_large")
MAX_CLASS_SERIES = 100


class ModelMetrics:
    def __init__(self, counters: SharedCounters, classifier: Classifier) -> None:
        self._counters, self.runtime = counters, (classifier.device, classifier.engine, classifier.precision)
        self.queue, self.decode, self.inference = (Histogram(counters, SECONDS) for _ in STAGES)
        self.batch_size, self.confidence = Histogram(counters, BATCH_SIZES), Histogram(counters, CONFIDENCES)
        self.reference_confidence = classifier.card.accuracy and classifier.card.accuracy.confidence
        self._reason_slots = {reason: counters.new_counters(1) for reason in REASONS}
        series = _class_series(classifier.card.labels)
        self._series_slots = {name: counters.new_counters(1) for name in dict.fromkeys(series)}
        self._class_slots = [self._series_slots[name] for name in series]
        cuts = classifier.card.thresholds
        tells_unknown = cuts is not None and cuts.unknown is not None and classifier.has_distance
        self.reference_unknown_share = (cuts.unknown_share or 0.0) if cuts and tells_unknown else None
        possible = [decision for decision in DECISIONS if cuts and (tells_unknown or decision != "unknown")]
        self._decision_slots = {decision: counters.new_counters(1) for decision in possible}
        self._embedding_slot = counters.new_counters(1)

    def count_answer(self, answer: Answer, want: Want) -> None:
        """Its decision is by the model's own cuts, so that no client can move what drift is judged by."""
        best, slots = answer[0], self._counters.own
        if want is not Want.ANSWER:
            slots[self._embedding_slot] += 1
            if want is Want.EMBEDDING:
                return
        self.confidence.observe(best.probability)
        slots[self._class_slots[best.index]] += 1
        if answer.decision:
            slots[self._decision_slots[answer.decision]] += 1

    def count_rejection(self, error: ImageError) -> None:
        self._counters.own[self._reason_slots[error.code]] += 1

    def answers(self) -> dict[str, float]:
        return {name: self._counters.total(slot) for name, slot in self._series_slots.items()}

    def decisions(self) -> dict[str, float]:
        return {decision: self._counters.total(slot) for decision, slot in self._decision_slots.items()}

    def embeddings(self) -> float:
        return self._counters.total(self._embedding_slot)

    def rejections(self) -> dict[str, float]:
        return {reason: self._counters.total(slot) for reason, slot in self._reason_slots.items()}


def model_families(models: Mapping[tuple[str, str], ModelMetrics]) -> Iterator[Metric]:
    """`models` is by name and version."""
    who = ("model", "version")
    info = GaugeMetricFamily("convserve_model_info", "Models served.", labels=(*who, "device", "engine", "precision"))
    stages = HistogramMetricFamily(
        "convserve_stage_duration_seconds", "Time that an image spent in each stage.", labels=(*who, "stage")
    )
    batches = HistogramMetricFamily("convserve_batch_size", "Images in each run of a model.", labels=who)
    confidence = HistogramMetricFamily("convserve_confidence", "Probability of the top class.", labels=who)
    reference = GaugeMetricFamily(
        "convserve_reference_confidence", "Its mean on held-out data, from the model's card.", labels=who
    )
    answers = CounterMetricFamily("convserve_predictions", "Images by top class.", labels=(*who, "class"))
    decisions = CounterMetricFamily("convserve_decisions", "Images by decision.", labels=(*who, "decision"))
    unknown = GaugeMetricFamily(
        "convserve_reference_unknown_share", "Share of held-out images that are unknown, from the card.", labels=who
    )
    embeddings = CounterMetricFamily("convserve_embeddings", "Embeddings given.", labels=who)
    rejected = CounterMetricFamily("convserve_rejected_images", "Images that were unreadable.", labels=(*who, "reason"))
    for model, metrics in models.items():
        info.add_metric((*model, *metrics.runtime), 1)
        for stage in STAGES:
            getattr(metrics, stage).add_to(stages, *model, stage)
        metrics.batch_size.add_to(batches, *model)
        metrics.confidence.add_to(confidence, *model)
        if metrics.reference_confidence:
            reference.add_metric(model, metrics.reference_confidence)
        if metrics.reference_unknown_share is not None:
            unknown.add_metric(model, metrics.reference_unknown_share)
        embeddings.add_metric(model, metrics.embeddings())
        counted = ((answers, metrics.answers()), (decisions, metrics.decisions()), (rejected, metrics.rejections()))
        for family, counts in counted:
            for label, count in counts.items():
                family.add_metric((*model, label), count)
    yield from (info, stages, batches, confidence, reference, answers, decisions, unknown, embeddings, rejected)


def live_family(is_live: Mapping[tuple[str, str], bool]) -> Metric:
    family = GaugeMetricFamily(
        "convserve_model_live", "1 for the version that answers by default, 0 if staged.", labels=("model", "version")
    )
    for model, live in is_live.items():
        family.add_metric(model, live)
    return family


def load_families(failed: Iterable[tuple[str, str]], failures: int) -> Iterator[Metric]:
    files = GaugeMetricFamily(
        "convserve_model_load_failed", "Files that cannot be served.", labels=("model", "version")
    )
    for model in failed:
        files.add_metric(model, 1)
    yield files
    yield CounterMetricFamily("convserve_model_load_failures", "Failures to read models.", value=failures)


def _class_series(labels: list[str]) -> list[str]:
    """Each class's series. Where there are too many, neighbours share one, in the same way on every replica."""
    size = -(-len(labels) // MAX_CLASS_SERIES)
    groups = [labels[start : start + size] for start in range(0, len(labels), size)]
    return [group[0] if len(group) == 1 else f"{group[0]} ... {group[-1]}" for group in groups for _ in group]
