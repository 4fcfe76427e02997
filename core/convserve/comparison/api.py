"""`convserve.compare`: all that the `compare` command does, short of printing."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from convserve.comparison.classes import JointClasses
from convserve.comparison.formatting import failures
from convserve.comparison.result import ChangedImage, ClassChange, Comparison, ModelSummary
from convserve.comparison.running import Reply, ms_per_image, replies
from convserve.comparison.scoring import Case, MeanAveragePrecision, Top1
from convserve.datasets import Sample, label_names
from convserve.decisions.rule import DECISIONS
from convserve.errors import ConvserveError, DataError
from convserve.evaluation.api import loaded
from convserve.evaluation.held_out import may_be_training_data
from convserve.evaluation.unlabelled import read_maybe_labelled
from convserve.files import PathLike
from convserve.outputs import check_output
from convserve.runtime.classifier import Classifier
from convserve.runtime.devices import Device, Engine
from convserve.terminal import note

_EFFECTS: dict[tuple[bool, bool], Literal["broken", "fixed"]] = {(True, False): "broken", (False, True): "fixed"}


def compare(
    old: PathLike | Classifier,
    new: PathLike | Classifier,
    data: PathLike,
    *,
    html: PathLike | None = None,
    max_drop: float | None = None,
    max_changed: float | None = None,
    include_training: bool = False,
    device: Device = "auto",
    engine: Engine = "auto",
) -> Comparison:
    """Run two models on the images that `evaluate` would take from `data`, which need have no labels.

    `passed` is False if accuracy falls by more than `max_drop`, or more than the share `max_changed` of the answers
    change. Images that either model was trained on count as changed or not, but play no part in accuracy.
    """
    for option, share in (("--max-drop", max_drop), ("--max-changed", max_changed)):
        if share is not None and not 0 <= share < 1:
            raise ConvserveError(f"{option} is {share:g}; give a share from 0 to below 1, such as 0.01 for 1%")
    models, data = [loaded(each, device, engine) for each in (old, new)], Path(data)
    if html:
        check_output("--html", Path(html), "page", [data, *(each.path for each in models)])
    cards = [each.card for each in models]
    classes, multi_label = JointClasses(*cards), any(card.multi_label for card in cards)
    dataset, labelled = read_maybe_labelled(data, cards)
    samples = dataset.scoring_samples
    places = classes.find(label_names(samples)) if labelled else {}
    if not places:
        unscored = f"no image in {data} is labelled with a class of either model"
        if max_drop is not None:
            raise DataError(f"--max-drop needs labels, and {unscored}; give labelled data, or use --max-changed")
        note(f"Only answers and speed are compared, as {unscored}")
    for each in models:
        if places and may_be_training_data(each.card, dataset):
            note(
                f"{each.path} may score far too well: it has no fingerprints, and {data} seems to be its training data"
            )

    olds, news = (
        replies(model, outputs, samples, include_training or not places, with_scores=multi_label and bool(places))
        for model, outputs in zip(models, (classes.of_old, classes.of_new), strict=True)
    )
    cases, unreadable = _cases(samples, olds, news, places)
    scored = [case for case in cases if case.truth is not None]
    if max_drop is not None and not scored:
        raise DataError(
            f"--max-drop has no image in {data} to go by: each is unreadable, trained on, or of neither model's "
            "classes; give images that neither model has seen"
        )
    score = (MeanAveragePrecision(scored, classes) if multi_label else Top1(scored)) if scored else None
    present = {place for case in scored for place in case.truth or ()}
    speeds = ms_per_image(models, [case.sample for case in cases])
    result = Comparison(
        old=_summary(models[0], speeds[0], [case.old for case in cases]),
        new=_summary(models[1], speeds[1], [case.new for case in cases]),
        data=dataset.describe(dataset.scoring_split),
        images=len(cases),
        changed=sum(case.old.top != case.new.top for case in cases),
        changed_labels=sum(case.old.given != case.new.given for case in cases) if multi_label else None,
        metric="map" if multi_label else "top1",
        accuracy=score.of(range(len(classes.labels))) if score else None,
        shared=score.of(classes.shared) if score and present - classes.shared else None,
        speedup=speeds[0] / speeds[1],
        classes=_class_changes(cases, classes, score),
        changes=_changed_images(cases, classes.labels),
        trained_on=sum(case.old.trained_on or case.new.trained_on for case in cases),
        missing=dict(Counter(name for case in cases if places for name in case.sample.labels if name not in places)),
        unreadable=unreadable,
        failures=[],
        passed=True,
    )
    result.failures = failures(result, max_drop, max_changed)
    result.passed = not result.failures
    note(*(f"Left out {path}: {cause}" for path, cause in unreadable.items()))
    if html:
        from convserve.comparison.html_report import write_page  # matplotlib is slow to import

        write_page(Path(html), result, samples, cards[1].resize)
        note(f"Wrote {html}")
    return result


def _cases(
    samples: Sequence[Sample], olds: Sequence[Reply | str], news: Sequence[Reply | str], places: dict[str, int]
) -> tuple[list[Case], dict[str, str]]:
    """The images that both models answered, and why each of the others was not."""
    cases, unreadable = [], {}
    for sample, old, new in zip(samples, olds, news, strict=True):
        if isinstance(old, str) or isinstance(new, str):
            unreadable[str(sample.path)] = str(old if isinstance(old, str) else new)
            continue
        truth = tuple(sorted({places[name] for name in sample.labels if name in places}))
        is_scored = places and (truth or sample.tags is not None) and not (old.trained_on or new.trained_on)
        cases.append(Case(sample, old, new, truth if is_scored else None))
    if not cases:
        path, cause = next(iter(unreadable.items()))
        raise DataError(f"none of the {len(samples)} files can be read; {path}: {cause}")
    return cases, unreadable


def _summary(model: Classifier, speed: float, found: Sequence[Reply]) -> ModelSummary:
    counts = Counter(reply.decision for reply in found)
    decisions = {str(name): counts[name] for name in DECISIONS if model.card.thresholds}
    megabytes = model.path.stat().st_size / 1e6
    return ModelSummary(
        str(model.path), len(model.card.labels), megabytes, model.device, model.engine, speed, decisions
    )


def _class_changes(
    cases: Sequence[Case], classes: JointClasses, score: Top1 | MeanAveragePrecision | None
) -> list[ClassChange]:
    old = Counter(place for case in cases for place in case.old.given)
    new = Counter(place for case in cases for place in case.new.given)
    old_at, new_at = ({place: index for index, place in enumerate(each)} for each in (classes.of_old, classes.of_new))
    figures = [score.of([place]) if score else None for place in range(len(classes.labels))]
    changes = [
        ClassChange(label, old_at.get(place), new_at.get(place), old[place], new[place], figures[place])
        for place, label in enumerate(classes.labels)
    ]

    def rank(each: ClassChange) -> tuple[bool, float, int]:
        return (
            not each.accuracy,
            each.accuracy.change if each.accuracy else 0,
            -abs(each.new_answers - each.old_answers),
        )

    return sorted(changes, key=rank)


def _changed_images(cases: Sequence[Case], labels: Sequence[str]) -> list[ChangedImage]:
    def names(places: Sequence[int]) -> list[str]:
        return [labels[place] for place in places]

    changes = [
        ChangedImage(
            str(sample.path),
            names(old.given),
            names(new.given),
            old.probability,
            new.probability,
            truth=None if truth is None else names(truth),
            effect=_EFFECTS.get((old.given == truth, new.given == truth)),
        )
        for sample, old, new, truth in cases
        if old.given != new.given
    ]
    return sorted(changes, key=lambda each: (("broken", "fixed", None).index(each.effect), -each.new_probability))
