"""From a model file and images to the fastest model file that is accurate enough."""

import platform
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Literal

import onnx
import onnx_ir as ir

from convserve.cpus import cpu_budget
from convserve.errors import ConvserveError, ModelError
from convserve.evaluation.held_out import FEWEST_IMAGES
from convserve.files import PathLike, replacing
from convserve.model.card import ModelCard, Optimization, VariantResult
from convserve.model.file import save_model
from convserve.model.paths import RUN_FLOAT_MODEL, RUN_MODEL, model_file
from convserve.outputs import check_output
from convserve.runtime.classifier import Classifier
from convserve.runtime.devices import Device, Engine
from convserve.runtime.engines import WORTH_OPENVINO_S, has_openvino
from convserve.terminal import note
from convserve_export.graph_edits import input_shape
from convserve_export.optimize.cascade import cascades, lower_resolutions, smaller
from convserve_export.optimize.data import choose_images
from convserve_export.optimize.decisions import DecisionKeeper, DecisionsLostError
from convserve_export.optimize.inference import Engines, predict
from convserve_export.optimize.scoring import choose, score, stated_accuracy
from convserve_export.optimize.sources import Part, Source, load_sources
from convserve_export.optimize.variants import Network, Variant, gpu_variants_of

Cascade = Path | int | Literal["auto", "none"]

_LEAST_TOLERANCE = 0.002  # nats


def optimize(
    model: PathLike,
    data: PathLike,
    out: PathLike,
    *,
    calibrate: PathLike | None = None,
    keep: float = 0.99,
    agree: float = 0.93,
    force: bool = False,
    include_training: bool = False,
    cascade: PathLike | int = "auto",
    device: Device = "auto",
    engine: Engine = "auto",
) -> Optimization:
    """Write the fastest variant of `model` that is accurate enough on `data`, and return the record in its card.

    `cascade` is a cheaper model with the same classes, or the shorter side at which to run `model` first. "auto"
    finds a side, and "none" tries no cascade.
    """
    for option, share in (("--keep", keep), ("--agree", agree)):
        if not 0 < share <= 1:
            raise ConvserveError(f"{option} is {share:g}; give a share above 0 and at most 1, such as 0.99")
    out, cascade = Path(out), _parse_cascade(cascade)
    paths = [model_file(model), *([model_file(cascade)] if isinstance(cascade, Path) else [])]
    check_output("--out", out, "model", paths)
    device, engines = _targets(paths[0], device, engine)
    if device != "cpu" and cascade not in ("auto", "none"):
        raise ModelError(
            f"a cascade varies its second batch's size, which {device} would plan anew each time; "
            "leave out --cascade, or add --device cpu"
        )
    given, *others = load_sources(paths)
    if device != "cpu" and given.is_for_cpus:
        given = _for_gpus(given, out)
    card, firsts = given.card, _first_stages(given, others, cascade)
    splits = choose_images(Path(data), Path(calibrate) if calibrate else None, card, include_training)
    labelled = splits.truths is not None
    required = keep if labelled else agree

    can_tell = force or len(splits.scoring) >= FEWEST_IMAGES
    if not can_tell:
        note(
            f"Only {len(splits.scoring)} images can score, and it takes {FEWEST_IMAGES} to tell whether accuracy "
            "holds, so only exact rewrites are tried. Give more images, or pass --force."
        )
    note(f"Calibrating {given.path.name} on {len(splits.calibration)} images from {splits.calibration_name}")
    last = given.parts[-1]
    reference = predict(last.model, splits.calibration)
    network = Network(last.model, splits.calibration, reference, engines, card.multi_label)
    tolerance = max(1 - keep, _LEAST_TOLERANCE)  # a divergence of x nats tends to cost well under x of the top-1
    if device == "cpu":
        later = last.variants(network, tolerance, exact_only=not can_tell)
        variants = [given.as_variant()] if given.rule else list(later)
        if can_tell and cascade == "auto" and not firsts:
            firsts = _automatic_first_stages(last, card)
        if can_tell and firsts:
            average = given.rule is not None and given.rule.averages
            variants += cascades(firsts, last, network, later, card, required, labelled, average)
    elif given.rule or last.is_finished:
        variants = [given.as_variant()]
    else:
        variants = gpu_variants_of(network, tolerance, device, exact_only=not can_tell)
    note(f"Scoring {len(variants)} variants on {splits.scoring_name}, on the {device} device")
    trials, images = score(variants, card, splits, device, engines)
    keeper = DecisionKeeper(given.path, card, splits, required)
    exact = {each.name for each in variants if each.exact}
    best, chosen, graph, reason = _winner(
        given, variants, trials, lambda running: choose(running, exact, required, images, force, engine), keeper
    )

    record = Optimization(
        source=given.path.name,
        chosen=best.name,
        reason=reason,
        criterion="kept" if labelled else "agreement",
        required=required,
        data=splits.scoring_name,
        images=images,
        calibration_data=splits.calibration_name,
        calibration_images=len(splits.calibration),
        machine=f"{platform.machine()}, {cpu_budget()} cores",
        device=device,
        engine=best.engine,
        trials=trials,
    )
    if chosen is not variants[0] or not card.stages:  # otherwise the earlier record still tells what the graph is
        card.optimization = record
    card.accuracy = stated_accuracy(card, best, trials[0], chosen.exact, splits)
    with replacing(out) as draft:
        save_model(graph, card, draft)
        Classifier(draft, device, engine=engine)  # the checks that a server makes
    return record


def _parse_cascade(cascade: PathLike | int) -> Cascade:
    if cascade in ("auto", "none"):
        return "auto" if cascade == "auto" else "none"
    if isinstance(cascade, int) or (isinstance(cascade, str) and cascade.isdecimal()):
        return int(cascade)
    return Path(cascade)


def _winner(
    given: Source,
    variants: list[Variant],
    trials: list[VariantResult],
    best_of: Callable[[list[VariantResult]], tuple[VariantResult, str]],
    keeper: DecisionKeeper,
) -> tuple[VariantResult, Variant, onnx.ModelProto, str]:
    """The best trial that keeps the decisions, its variant, the graph to write, and the reason in words.

    The card of `given` gets that variant's thresholds and stages.
    """
    remarks = ""
    while True:
        best, reason = best_of(trials)
        chosen = next(each for each in variants if each.name == best.name)
        if chosen is variants[0]:
            return best, chosen, onnx.load(given.path), reason + remarks
        model, stages = ir.to_proto(chosen.model), chosen.stages or [given.parts[0].stage()]
        try:
            given.card.thresholds = keeper.complete(model, stages[0].name == given.parts[0].name, chosen.exact)
        except DecisionsLostError as error:
            remarks += f" {best.name} is faster, but {error}."
            trials = [trial for trial in trials if trial.name != best.name]
        else:
            given.card.stages = stages
            return best, chosen, model, reason + remarks


def _targets(source: Path, device: Device, engine: Engine) -> tuple[Device, Engines]:
    """The device that a server would take for `source`, and the engines that it could take for a variant."""
    classifier = Classifier(source, device, engine=engine)
    note(*classifier.notes)
    is_open = engine == "auto" and classifier.device == "cpu" and has_openvino()
    if classifier.engine == "openvino" or (is_open and classifier.seconds_per_image >= WORTH_OPENVINO_S):
        return "cpu", ("onnxruntime", "openvino")
    return classifier.device, ("onnxruntime",)


def _for_gpus(given: Source, out: Path) -> Source:
    """The float model of a training run, in place of the one that was made for CPUs."""
    path = given.path.with_name(RUN_FLOAT_MODEL)
    if given.path.name != RUN_MODEL or not path.is_file():
        note(f"{given.path} was made for CPUs, and is kept as it is. Its float source may be faster on a GPU.")
        return given
    check_output("--out", out, "model", [path])
    note(f"{given.path} was made for CPUs, so this starts from {path}.")
    return load_sources([path])[0]


def _first_stages(given: Source, others: list[Source], cascade: Cascade) -> list[Part]:
    """The first stage that was asked for, or else the model's own if it is a cascade."""
    if isinstance(cascade, int):
        return [_at_side(given.path, given.parts[0], cascade)]
    for other in others:
        _check_same_task(other.path, other.card, given.card)
        given.card.trained_on = [*(given.card.trained_on or ()), *(other.card.trained_on or ())] or None
        first = other.parts[0]
        if other.rule:
            note(f"{other.path} is a cascade itself, so only its first stage, {first.name}, is used.")
        is_taken = first.name in (part.name for part in given.parts)  # a stage is asked for by its name
        return [replace(first, name=f"{other.path.resolve().parent.name}/{first.name}") if is_taken else first]
    if given.rule and cascade == "none":
        note(f"{given.path} is a cascade already, and stays one. For a single network, start from a source of it.")
    return given.parts[:-1]


def _automatic_first_stages(part: Part, card: ModelCard) -> list[Part]:
    """At a lower resolution, features tell fewer foreign images, and the scoring images hold none to show it."""
    if card.thresholds is None or card.thresholds.unknown is None:
        return lower_resolutions(part.name, part.model)
    note("No lower resolution is tried, as it would weaken the unknown decision; --cascade PIXELS asks for one.")
    return []


def _check_same_task(path: Path, small: ModelCard, card: ModelCard) -> None:
    if small.labels != card.labels and (small.class_ids is None or small.class_ids != card.class_ids):
        raise ModelError(f"{path} has other classes than the model; a cascade needs the same ones, in the same order")
    if small.multi_label != card.multi_label:
        kinds = ["multi-label" if each.multi_label else "single-label" for each in (small, card)]
        raise ModelError(f"{path} is {kinds[0]} and the model is {kinds[1]}; a cascade needs two of one kind")
    if small.resize.channels != card.resize.channels:
        raise ModelError(
            f"{path} takes {small.resize.channels} colour channels and the model {card.resize.channels}; "
            "a cascade needs the same number"
        )


def _at_side(source: Path, part: Part, side: int) -> Part:
    if not 0 < side < (shorter := min(input_shape(part.model)[:2])):
        raise ModelError(f"--cascade {side} is not a lower resolution; give a number from 1 to {shorter - 1}")
    try:
        return smaller(part.name, part.model, side)
    except ModelError as error:
        raise ModelError(
            f"{source} cannot run at {side} pixels ({error}); try another size or a smaller model"
        ) from None
