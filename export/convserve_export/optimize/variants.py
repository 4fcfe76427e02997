"""The single-network variants of a model. Every choice here is made on calibration images or by the clock."""

from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from convserve.errors import DeviceError, ModelError
from convserve.imaging.decode import Pixels
from convserve.model.card import Stage
from convserve.model.file import ModelSource
from convserve.report import layer_report
from convserve.report.outline import outline_of
from convserve.runtime.agreement import divergences
from convserve.runtime.cascade import margins
from convserve.runtime.devices import Device
from convserve.runtime.engines import CLEARLY_FASTER
from convserve.runtime.session import Probabilities
from convserve.terminal import note, progress
from convserve_export.graph_edits import name_of, up_to
from convserve_export.optimize.inference import BATCH, Engines, predict, time_models
from convserve_export.optimize.passes.channels import drop_dead_channels, equalise, smooth
from convserve_export.optimize.passes.fp16 import SUMMING, Fp16Converter
from convserve_export.optimize.passes.int8 import CLIP_COSTS, Quantiser, quantisable
from convserve_export.optimize.passes.stem import fold_stem
from convserve_export.optimize.passes.tokens import drop_unread_tokens, split_attention
from convserve_export.optimize.passes.weight_layers import answering_layers

_STEMS = {"normalisation folded into the stem": False, "space-to-depth stem": True}  # whether in blocks
_TOKEN_REWRITES = {"unread tokens dropped": drop_unread_tokens, "attention split": split_attention}
_ROUNDING = 1e-3  # of each probability; more than float32 rounding gives
_PROBES = 48  # images that compare settings; a third of them rank layers
_ROUGH_TOLERANCE = 0.03  # nats on the probes, which are the hardest images
_MOST_RUNS = 24  # a deep network's layers are ranked in runs of neighbours


@dataclass
class Variant:
    name: str
    model: ir.Model
    recipe: list[str] = field(default_factory=list)
    exact: bool = False  # gives the original's output, up to float32 rounding
    stages: list[Stage] | None = None  # if it is a cascade


@dataclass
class Network:
    """A float model with its calibration images, and its output for them."""

    model: ir.Model
    pixels: Pixels
    reference: Probabilities
    engines: Engines = ("onnxruntime",)  # on which variants are timed
    multi_label: bool = False

    def divergence(self, model: ir.Model, count: int, device: Device = "cpu") -> float:
        """The mean on the `count` images with the least sure answers, where a small error shows best."""
        sureness = margins(self.reference, multi_label=True) if self.multi_label else self.reference.max(axis=1)
        probes = np.argsort(sureness, kind="stable")[:count]
        outputs = predict(model, self.pixels[probes], device)
        return float(divergences(self.reference[probes], outputs, self.multi_label).mean())

    def is_matched_by(self, model: ir.Model) -> bool:
        """A rewrite goes by a graph's form, and another network may share that form and mean something else."""
        try:
            return np.allclose(predict(model, self.pixels[:BATCH]), self.reference[:BATCH], _ROUNDING, atol=1e-12)
        except ModelError:
            return False


def stage_of(name: str, source: ModelSource, share: float = 1.0) -> Stage:
    """The card's entry for the model file `source`."""
    report, graph = layer_report(source), outline_of(source)
    return Stage.model_validate({"name": name, "share": share, "report": report, "graph": graph})


def variants_of(network: Network, tolerance: float | None, exact_only: bool = False) -> list[Variant]:
    """The original, its exact rewrite if that is faster, and int8.

    If int8 diverges by more than `tolerance` nats, there is a further one with its most sensitive layers in float.
    Without a tolerance those are not sought, and only the first few layers are tried in float.
    """
    original = Variant("fp32", network.model, exact=True)
    pruned = _without_dead_channels(_with_token_rewrites(original, network), network)
    stems = {step: model for step, blocks in _STEMS.items() if (model := fold_stem(pruned.model, blocks))}
    rewritten = _with_float_stem(pruned, stems, network)
    variants = [original] if rewritten is original else [original, rewritten]
    if exact_only:
        return variants
    if not quantisable(pruned.model):
        note("There is no int8 variant: the model has no float32 Conv, Gemm or MatMul before its last layer.")
        return variants
    return variants + _in_int8(_with_int8_stem(pruned, stems, network), network, tolerance)


def gpu_variants_of(network: Network, tolerance: float, device: Device, exact_only: bool = False) -> list[Variant]:
    """The original and fp16. If that diverges by more than `tolerance` nats, also one with its sums in float32."""
    original = Variant("fp32", network.model, exact=True)
    if exact_only:
        return [original]
    converter = Fp16Converter(network.model, network.pixels)
    if not converter.has_work:
        note("There is no fp16 variant: the model has no float32 Conv, Gemm or MatMul that fits in float16.")
        return [original]
    recipe = ["weights and activations in float16"]
    recipe += [f"left in float32, as too large: {', '.join(converter.too_large)}"] if converter.too_large else []
    whole = Variant("fp16", converter.build(), recipe)
    try:
        if network.divergence(whole.model, _PROBES, device) <= tolerance:
            return [original, whole]
    except (DeviceError, ModelError) as error:
        note(f"There is no fp16 variant: {error}")
        return [original]
    careful = [*recipe, "pooling, normalisation and the last layer in float32"]
    return [original, whole, Variant("fp16 + float", converter.build((*SUMMING, converter.last_layer)), careful)]


def _with_token_rewrites(start: Variant, network: Network) -> Variant:
    """These only take work away, by less than a timing could show."""
    for steps in (list(_TOKEN_REWRITES), *([step] for step in _TOKEN_REWRITES)):  # one check, unless it fails
        found = start
        for step in steps:
            if model := _TOKEN_REWRITES[step](found.model):
                found = _rewritten(found, step, model)
        if found is not start and network.is_matched_by(found.model):
            return found
    return start


def _without_dead_channels(start: Variant, network: Network) -> Variant:
    step, model = "dead channels dropped", drop_dead_channels(start.model)
    return _rewritten(start, step, model) if model and _winner("fp32", start.model, {step: model}, network) else start


def _with_float_stem(start: Variant, stems: dict[str, ir.Model], network: Network) -> Variant:
    """Whichever stem is fastest, if that shows in the time of the whole network."""
    if not stems:
        return start
    whole = time_models([start.model], ("onnxruntime",), network.pixels[:1]).item()
    step = _winner("fp32 stem", _front(start.model), {step: _front(stems[step]) for step in stems}, network, whole)
    return _rewritten(start, step, stems[step]) if step else start


def _with_int8_stem(start: Variant, stems: dict[str, ir.Model], network: Network) -> Variant:
    """Whichever stem is fastest in int8."""
    if not stems:
        return start
    plain, *others = (Quantiser(_front(each), network.pixels[:2]).build() for each in (start.model, *stems.values()))
    step = _winner("int8 stem", plain, dict(zip(stems, others, strict=True)), network)
    return _rewritten(start, step, stems[step]) if step else start


def _rewritten(start: Variant, step: str, model: ir.Model) -> Variant:
    return Variant("fp32 rewritten", model, [*start.recipe, step], exact=True)


def _front(model: ir.Model) -> ir.Model:
    """The first two layers. Only they need timing when the stem changes, as the rest is the same."""
    return up_to(model, [name_of(answering_layers(model)[:2][-1].node.outputs[0])])


def _winner(
    subject: str, plain: ir.Model, options: dict[str, ir.Model], network: Network, whole: float | None = None
) -> str | None:
    """The fastest option, if it saves a clear share of `whole` seconds, or else of the time of `plain`."""
    # The mean over the engines, as the file may be served by either.
    before, *times = time_models([plain, *options.values()], network.engines, network.pixels).mean(axis=1)
    best = list(options)[np.argmin(times)] if before - min(times) > (1 - CLEARLY_FASTER) * (whole or before) else None
    for step, seconds in zip(options, times, strict=True):
        verdict = "kept" if step == best else "not kept"
        note(f"  {subject}, {step}: {1e3 * before:.3g} -> {1e3 * seconds:.3g} ms, {verdict}")
    return best


def _in_int8(start: Variant, network: Network, tolerance: float | None) -> list[Variant]:
    quantiser = Quantiser(smooth(equalise(start.model, network.pixels[:_PROBES]), network.pixels), network.pixels)
    built = {cost: quantiser.build(cost) for cost in CLIP_COSTS}
    rough = {cost: network.divergence(model, _PROBES) for cost, model in built.items()}
    clip_cost, layers = min(rough, key=rough.__getitem__), quantiser.layers
    whole = Variant(
        "int8", built[clip_cost], [*start.recipe, f"{len(layers)} layers in int8, clipping cost {clip_cost}"]
    )
    images, limit = (_PROBES, _ROUGH_TOLERANCE) if tolerance is None else (len(network.pixels), tolerance)
    if (divergence := rough[clip_cost] if tolerance is None else network.divergence(whole.model, images)) <= limit:
        return [whole]

    def mixed(in_float: list[str]) -> Variant:
        recipe = [*start.recipe, f"int8, clipping cost {clip_cost}", f"left in float: {', '.join(in_float)}"]
        return Variant("int8 + float", quantiser.build(clip_cost, in_float), recipe)

    size = -(-len(layers) // _MOST_RUNS)
    runs = [layers[start : start + size] for start in range(0, len(layers), size)]
    # The first layers have few channels to share their errors, and in MobileNetV3 cause nearly all the divergence.
    if len(runs) > 1 and network.divergence((early := mixed(runs[0])).model, images) <= limit:
        return [whole, early]
    if tolerance is None:
        return [whole]
    note(f"  int8 diverges by {divergence:.3f} nats, so its most sensitive layers are sought")
    harms = np.array(
        [
            network.divergence(quantiser.build(clip_cost, set(layers) - set(run)), _PROBES // 3)
            for run in progress(runs, len(runs), "Ranking layers")
        ]
    )
    # Small independent errors add up, so the mildest runs stay in int8 while their share of the whole is tolerable.
    order = np.argsort(harms, kind="stable")
    mild = order[np.cumsum(harms[order]) * divergence <= tolerance * harms.sum()]
    in_float = [name for position, run in enumerate(runs) if position not in mild for name in run]
    return [whole] if len(in_float) in (0, len(layers)) else [whole, mixed(in_float)]
