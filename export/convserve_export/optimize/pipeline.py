"""From a model file and images to the fastest model file that is accurate enough."""

import platform
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from convserve.cli.outputs import check_output
from convserve.cpus import cpu_budget
from convserve.errors import ModelError
from convserve.files import replacing
from convserve.model.card import ModelCard, Optimization
from convserve.model.file import save_model
from convserve.report import layer_report
from convserve.runtime.classifier import Classifier
from convserve.runtime.devices import Device
from convserve.terminal import note
from convserve_export.graph_edits import editable
from convserve_export.optimize.cascade import FirstStage, cascades
from convserve_export.optimize.cascade_graph import at_resolution
from convserve_export.optimize.data import choose_images
from convserve_export.optimize.inference import predict
from convserve_export.optimize.scoring import FEWEST_IMAGES, choose, score, stated_accuracy
from convserve_export.optimize.variants import Network, Variant, gpu_variants_of, stage_of, variants_of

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
    cascade: Path | int | None = None,
    device: Device = "cpu",
) -> Optimization:
    """Write the fastest variant of `source` that is accurate enough on `data`, and return the record in its card.

    `cascade` is a cheaper model with the same classes, or the shorter side at which to run `source` first.
    """
    paths = [source, cascade] if isinstance(cascade, Path) else [source]
    check_output("--out", out, "model", paths)
    cards = [_card(path) for path in paths]
    probe = Classifier(source, device, engine="onnxruntime")
    note(*probe.notes)
    device = probe.device
    del probe
    if device != "cpu" and cascade is not None:
        raise ModelError(
            f"a cascade varies its second batch's size, which {device} would plan anew each time; "
            "leave out --cascade, or add --device cpu"
        )
    card, models = cards[0], _load(paths)
    first = None
    if isinstance(cascade, Path):
        _check_same_task(cascade, cards[1], card)
        card.trained_on = [*(card.trained_on or ()), *(cards[1].trained_on or ())] or None
        first = FirstStage(cascade.name, cascade, models[1])
    elif cascade is not None:
        first = _smaller(source, models[0], card, cascade)
    splits = choose_images(data, calibrate, card, include_training)
    labelled = splits.truths is not None
    required = keep if labelled else agree

    can_tell = force or len(splits.scoring) >= FEWEST_IMAGES
    if not can_tell:
        note(
            f"Only {len(splits.scoring)} images can score, and it takes {FEWEST_IMAGES} to tell whether accuracy "
            "holds, so only exact rewrites are tried. Give more images, or pass --force."
        )
    with replacing(out) as draft:
        note(f"Calibrating {source.name} on {len(splits.calibration)} images from {splits.calibration_name}")
        network = Network(models[0], splits.calibration, predict(models[0], splits.calibration))
        # A divergence of x nats tends to cost well under x of the top-1.
        tolerance = max(1 - keep, _LEAST_TOLERANCE)
        if device == "cpu":
            variants = variants_of(network, tolerance, exact_only=not can_tell)
        else:
            variants = (
                gpu_variants_of(network, tolerance, device) if can_tell else [Variant("fp32", models[0], exact=True)]
            )
        if first and can_tell:
            note(f"Calibrating the first stage, {first.name}")
            variants += cascades(first, source, network, variants, required, labelled)
        note(f"Scoring {len(variants)} variants on {splits.scoring_name}, on the {device} device")
        trials, images = score(variants, splits, device)
        best, reason = choose(trials, {each.name for each in variants if each.exact}, required, images, force)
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
            trials=trials,
        )
        card.accuracy = stated_accuracy(card, best, trials[0], chosen.exact, splits)
        if chosen is variants[0]:
            save_model(onnx.load(source), card, draft)
        else:
            card.stages = chosen.stages or [stage_of(source.name, source, network.model)]
            save_model(ir.to_proto(chosen.model), card, draft)
        Classifier(draft, device)  # the checks that a server makes
    return card.optimization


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


def _smaller(source: Path, model: ir.Model, card: ModelCard, side: int) -> FirstStage:
    height, width, channels = card.resize.shape
    if not 0 < side < (shorter := min(height, width)):
        raise ModelError(f"--cascade {side} is not a lower resolution; give a number from 1 to {shorter - 1}")
    size = height * side // shorter, width * side // shorter
    small = at_resolution(model, size)
    try:
        layer_report(source, (channels, *size))  # first, as a layer with no output can crash onnxruntime
        predict(small, np.zeros((2, *size, channels), np.uint8))
    except ModelError as error:
        raise ModelError(
            f"{source} cannot run at {side} pixels ({error}); try another size or a smaller model"
        ) from None
    return FirstStage(f"{source.name} at {side} px", source, small)
