"""From a model file and images to the fastest model file that is accurate enough."""

import platform
from pathlib import Path
from typing import Literal

import onnx
import onnx_ir as ir

from convserve.cli.outputs import check_output
from convserve.cpus import cpu_budget
from convserve.errors import ModelError
from convserve.evaluation.held_out import FEWEST_IMAGES
from convserve.files import replacing
from convserve.model.card import ModelCard, Optimization
from convserve.model.file import save_model
from convserve.runtime.classifier import Classifier
from convserve.runtime.devices import Device, Engine
from convserve.runtime.engines import WORTH_OPENVINO_S, has_openvino
from convserve.terminal import note
from convserve_export.graph_edits import editable, input_shape
from convserve_export.optimize.cascade import FirstStage, cascades, lower_resolutions, smaller
from convserve_export.optimize.data import choose_images
from convserve_export.optimize.inference import Engines, predict
from convserve_export.optimize.scoring import choose, score, stated_accuracy
from convserve_export.optimize.variants import Network, gpu_variants_of, stage_of, variants_of

_OLDEST_OPSET = 18  # the passes write their nodes in this form
_LEAST_TOLERANCE = 0.002  # nats


def optimize(
    source: Path,
    data: Path,
    out: Path,
    *,
    calibrate: Path | None = None,
    keep: float,
    agree: float,
    force: bool = False,
    include_training: bool = False,
    cascade: Path | int | Literal["auto", "none"] = "auto",
    device: Device = "cpu",
    engine: Engine = "auto",
) -> Optimization:
    """Write the fastest variant of `source` that is accurate enough on `data`, and return the record in its card.

    `cascade` is a cheaper model with the same classes, or the shorter side at which to run `source` first. `auto`
    finds a side.
    """
    paths = [source, cascade] if isinstance(cascade, Path) else [source]
    check_output("--out", out, "model", paths)
    cards = [_card(path) for path in paths]
    device, engines = _targets(source, device, engine)
    card, models = cards[0], _load(paths)
    if device != "cpu" and cascade not in ("auto", "none"):
        raise ModelError(
            f"a cascade varies its second batch's size, which {device} would plan anew each time; "
            "leave out --cascade, or add --device cpu"
        )
    firsts = []
    if isinstance(cascade, Path):
        _check_same_task(cascade, cards[1], card)
        card.trained_on = [*(card.trained_on or ()), *(cards[1].trained_on or ())] or None
        firsts = [FirstStage(cascade.name, models[1])]
    elif isinstance(cascade, int):
        firsts = [_at_side(source, models[0], cascade)]
    splits = choose_images(data, calibrate, card, include_training)
    labelled = splits.truths is not None
    required = keep if labelled else agree

    can_tell = force or len(splits.scoring) >= FEWEST_IMAGES
    if not can_tell:
        note(
            f"Only {len(splits.scoring)} images can score, and it takes {FEWEST_IMAGES} to tell whether accuracy "
            "holds, so only exact rewrites are tried. Give more images, or pass --force."
        )
    note(f"Calibrating {source.name} on {len(splits.calibration)} images from {splits.calibration_name}")
    network = Network(models[0], splits.calibration, predict(models[0], splits.calibration), engines)
    tolerance = max(1 - keep, _LEAST_TOLERANCE)  # a divergence of x nats tends to cost well under x of the top-1
    if device != "cpu":
        variants = gpu_variants_of(network, tolerance, device, exact_only=not can_tell)
    else:
        variants = variants_of(network, tolerance, exact_only=not can_tell)
        if can_tell and cascade == "auto":
            firsts = lower_resolutions(source.name, network.model)
        if can_tell and firsts:
            variants += cascades(firsts, source, network, variants, required, labelled)
    note(f"Scoring {len(variants)} variants on {splits.scoring_name}, on the {device} device")
    trials, images = score(variants, splits, device, engines)
    best, reason = choose(trials, {each.name for each in variants if each.exact}, required, images, force, engine)
    chosen = next(each for each in variants if each.name == best.name)

    card.optimization = Optimization(
        source=source.name,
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
    card.accuracy = stated_accuracy(card, best, trials[0], chosen.exact, splits)
    if chosen is not variants[0]:
        card.stages = chosen.stages or [stage_of(source.name, source)]
    with replacing(out) as draft:
        save_model(onnx.load(source) if chosen is variants[0] else ir.to_proto(chosen.model), card, draft)
        Classifier(draft, device, engine=engine)  # the checks that a server makes
    return card.optimization


def _targets(source: Path, device: Device, engine: Engine) -> tuple[Device, Engines]:
    """The device that a server would take for `source`, and the engines that it could take for a variant."""
    classifier = Classifier(source, device, engine=engine)
    note(*classifier.notes)
    is_open = engine == "auto" and classifier.device == "cpu" and has_openvino()
    if classifier.engine == "openvino" or (is_open and classifier.seconds_per_image >= WORTH_OPENVINO_S):
        return "cpu", ("onnxruntime", "openvino")
    return classifier.device, ("onnxruntime",)


def _card(path: Path) -> ModelCard:
    card = Classifier(path, "cpu", engine="onnxruntime").card
    if card.stages and not card.optimization:
        raise ModelError(f"{path} loops over its images, which hides its layers; give its source an open batch size")
    if card.stages:
        raise ModelError(f"{path} is already optimised; start from its source, {card.stages[-1].name}")
    return card


def _load(paths: list[Path]) -> list[ir.Model]:
    """The models at one opset, so that they can share a graph."""
    protos = [onnx.load(path) for path in paths]
    opset = max(_OLDEST_OPSET, *(each.version for proto in protos for each in proto.opset_import if not each.domain))
    models = []
    for path, proto in zip(paths, protos, strict=True):
        try:
            models.append(editable(proto, opset))
        except (RuntimeError, onnx.version_converter.ConvertError) as error:
            cause = str(error).splitlines()[0]
            raise ModelError(f"{path} cannot be converted to opset {opset} ({cause}); export it again") from None
    return models


def _check_same_task(path: Path, small: ModelCard, card: ModelCard) -> None:
    if small.labels != card.labels and (small.class_ids is None or small.class_ids != card.class_ids):
        raise ModelError(f"{path} has other classes than the model; a cascade needs the same ones, in the same order")
    if small.resize.channels != card.resize.channels:
        raise ModelError(
            f"{path} takes {small.resize.channels} colour channels and the model {card.resize.channels}; "
            "a cascade needs the same number"
        )


def _at_side(source: Path, model: ir.Model, side: int) -> FirstStage:
    if not 0 < side < (shorter := min(input_shape(model)[:2])):
        raise ModelError(f"--cascade {side} is not a lower resolution; give a number from 1 to {shorter - 1}")
    try:
        return smaller(source.name, model, side)
    except ModelError as error:
        raise ModelError(
            f"{source} cannot run at {side} pixels ({error}); try another size or a smaller model"
        ) from None
