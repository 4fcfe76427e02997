"""From a traced graph to the report."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from convserve.model.card import ModelCard
from convserve.model.file import ModelSource, read_card, read_model
from convserve.model.paths import model_file
from convserve.report import costs
from convserve.report.graph import MAX_CHANNELS, Buffer, Shape, Step, image_input
from convserve.report.outline import read_outline
from convserve.report.receptive_field import receptive_fields
from convserve.report.schema import Layer, LayerReport
from convserve.report.staged import at_another_size, staged_report
from convserve.report.trace import Trace
from convserve.report.windows import CONVOLUTIONS, windows


def report_of(path: ModelSource, input_shape: str | Sequence[int] | None) -> LayerReport:
    model = read_model(path if isinstance(path, bytes) else model_file(path))
    card = read_card(model)
    if not (card and card.stages):
        return traced_report(Trace(model, image_input(model, input_shape)), card)
    if input_shape is None:
        return staged_report(card.stages)
    first = card.stages[0]
    if first.graph is None:
        card.need_source_graph("another input size")
    source = read_outline(first.graph or "")
    report = traced_report(Trace(source, image_input(source, input_shape)), None)
    return at_another_size(report, card.stages)


def traced_report(trace: Trace, card: ModelCard | None) -> LayerReport:
    """The report, with one layer for each step. Only a card can know how many parameters the source had."""
    stated = card.provenance.get("parameters") if card else None
    source_parameters = stated if isinstance(stated, int) else None
    layers = list(_layers(trace, named_after_modules=source_parameters is not None))
    unknown = [layer for layer in layers if layer["macs"] is None or layer["elementwise"] is None]
    strange = sorted({layer["op"] for layer in unknown} - costs.KNOWN)
    notes = [f"Unknown operators: {', '.join(strange)}."] if strange else []
    if unknown:
        notes.append(f"{len(unknown)} of {len(layers)} layers could not be counted, so the totals are lower bounds.")
    if side_macs := sum(costs.macs(step) or 0 for step in trace.side_steps):
        notes.append(f"The outputs beside the probabilities take {side_macs:,} more MACs, which are not listed.")
    macs = sum(layer["macs"] or 0 for layer in layers)
    return {
        "input_shape": list(trace.image.shape[1:]),
        "totals": {
            "parameters": sum(layer["parameters"] for layer in layers),
            "source_parameters": source_parameters,
            "macs": macs,
            "flops": 2 * macs,
            "elementwise": sum(layer["elementwise"] or 0 for layer in layers),
            "weight_bytes": sum(layer["weight_bytes"] for layer in layers),
            "activation_bytes": sum(layer["activation_bytes"] or 0 for layer in layers),
            "peak_activation_bytes": _peak_bytes(trace) // trace.image.shape[0],
        },
        "layers": layers,
        "unknown": [layer["name"] for layer in unknown],
        "notes": notes,
    }


def _layers(trace: Trace, named_after_modules: bool) -> Iterator[Layer]:
    batch = trace.image.shape[0]
    owners: dict[Buffer, str] = {}  # a weight counts at the first layer that uses it
    untrained = set(trace.tensors[trace.image.name].buffers)  # activations that nothing learned has touched
    for step, field in zip(trace.steps, receptive_fields(trace), strict=True):
        weights = costs.weights(step)
        if all(tensor.buffers[0] in untrained for tensor in step.activations):
            if step.op in costs.ARITHMETIC:  # a mean and a deviation for each channel of the image are not learned
                weights = {buffer: buffer.elements > MAX_CHANNELS for buffer in weights}
            if not any(weights.values()):
                untrained.update(tensor.buffers[0] for tensor in step.outputs)
        own = [buffer for buffer in weights if owners.setdefault(buffer, step.name) == step.name]
        shared = [buffer for buffer, learned in weights.items() if learned and buffer not in own]
        macs, elementwise = costs.macs(step), costs.elementwise(step)
        output_bytes = sum(tensor.buffers[0].bytes for tensor in step.outputs)
        layer: Layer = {
            "name": step.name,
            "module": _module(step, named_after_modules),
            "op": step.op,
            "input_shape": _per_image(step.activations[0].shape, batch),
            "output_shape": _per_image(step.outputs[0].shape, batch),
            "parameters": sum(buffer.elements for buffer in own if weights[buffer]),
            "macs": macs and macs // batch,
            "flops": macs and 2 * macs // batch,
            "elementwise": elementwise and elementwise // batch,
            "weight_bytes": sum(buffer.bytes for buffer in own),
            "activation_bytes": None if step.outputs[0].shape is None else output_bytes // batch,
            "receptive_field": field.size,
            "cumulative_stride": field.stride,
            "inputs": [tensor.buffers[0].name for tensor in step.activations],
            "notes": [f"shares {buffer.elements:,} parameters with {owners[buffer]}" for buffer in shared],
        }
        if field.axes and (shape := layer["output_shape"]) and min(field.axes) >= -len(shape):
            layer["spatial_axes"] = [axis + len(shape) for axis in field.axes]
            if field.start:
                layer["receptive_field_start"] = field.start
        if step.op not in costs.KNOWN:
            layer["notes"].append("unknown operator")
        if step.has_shapes:
            _add_geometry(layer, step, batch)
        yield layer


def _add_geometry(layer: Layer, step: Step, batch: int) -> None:
    if not (sliding := windows(step)):
        return
    layer["kernel"] = [window.kernel for window in sliding]
    layer["stride"] = [window.stride for window in sliding]
    layer["padding"] = [[window.before, window.after] for window in sliding]
    layer["dilation"] = [window.dilation for window in sliding]
    layer["formula"] = [window.formula for window in sliding]
    axes = zip(("columns", "rows", "slices"), reversed(sliding), strict=False)
    if unused := [f"{window.unused} of {window.size} {axis}" for axis, window in axes if window.unused]:
        layer["notes"].append(f"the stride leaves the last {' and '.join(reversed(unused))} unused")
    if step.op in CONVOLUTIONS:
        outputs = step.outputs[0].size // batch
        biases = outputs if costs.has_bias(step) else 0
        layer["groups"] = step.setting("group", 1)
        layer["dense_parameters"] = step.inputs[0].size // batch * outputs + biases
        layer["unshared_parameters"] = (layer["macs"] or 0) + biases  # a weight of its own for each product


def _module(step: Step, named_after_modules: bool) -> str | None:
    """The PyTorch module, from whichever trace of it the exporter left."""
    if named_after_modules:
        return step.name.split("/")[0] if step.name.split("/")[0] != step.op else None
    # A convolution with batch normalisation folded in takes over that module's name, but keeps its weights' name.
    for buffer in costs.weights(step):
        if buffer.name.endswith(".weight"):
            return buffer.name.removesuffix(".weight")
    for entry in step.node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":  # as in ['', 'layer1', 'layer1.0', 'relu_1']
            scopes = re.findall(r"'([^']*)'", entry.value)
            return (scopes[-2] or None) if len(scopes) > 1 else None
    if not step.name.startswith("/"):
        return None
    path: list[str] = []
    for scope in step.name.split("/")[1:-1]:  # as in /layer1/layer1.0/conv1/Conv
        if path and scope.startswith(f"{path[-1]}."):
            path.pop()
        path.append(scope)
    return ".".join(path) or None


def _per_image(shape: Shape | None, batch: int) -> list[int] | None:
    """`shape` without the batch, which a Reshape or Transpose may have merged or moved."""
    if shape is None:
        return None
    for axis, size in enumerate(shape):
        if size % batch == 0:
            rest = [*shape[:axis], size // batch, *shape[axis + 1 :]]
            return rest[1:] if rest[0] == 1 and (len(rest) > 1 or math.prod(shape) == batch) else rest
    return list(shape)


def _peak_bytes(trace: Trace) -> int:
    """The most that is alive at once when layers run in the graph's order, and none works in place."""
    kept = [*trace.outputs, *(tensor for step in trace.steps for tensor in step.activations)]
    uses = Counter(tensor.buffers[0] for tensor in kept if tensor.varies)
    alive = set(trace.tensors[trace.image.name].buffers)
    peak = 0
    for step in trace.steps:
        alive.update(tensor.buffers[0] for tensor in step.outputs)
        peak = max(peak, sum(buffer.bytes for buffer in alive))
        uses.subtract(tensor.buffers[0] for tensor in step.activations)
        alive = {buffer for buffer in alive if uses[buffer]}
    return peak
