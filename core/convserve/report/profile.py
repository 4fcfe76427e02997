"""Measured time for each layer, from onnxruntime's profiler on the graph as it really runs."""

import json
import re
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx_ir import DataType

from convserve.errors import ModelError, one_line
from convserve.model.file import read_card, read_model
from convserve.model.paths import model_file
from convserve.report.graph import image_input
from convserve.report.layers import traced_report
from convserve.report.schema import Layer, LayerReport
from convserve.report.stage_graphs import stage_graphs
from convserve.report.staged import staged_report
from convserve.report.trace import Trace
from convserve.runtime.session import InferenceSession, open_session

WARM_UP_RUNS = 2
MIN_RUNS, MAX_RUNS = 5, 50
MEASURING_S = 1.0
SLOWEST = 5
# What onnxruntime puts around a tensor's name when it names a kernel after it.
_DECORATIONS = re.compile(r"^InsertedPrecisionFreeCast_|(_bn|_mul)?_nchwc$")


def profiled_report(path: Path, input_shape: str | Sequence[int] | None = None) -> LayerReport:
    """The layer report, with each layer's time on one core. A layer that was fused into another has none."""
    path = model_file(path)
    model = read_model(path)
    card = read_card(model)
    if not (card and card.stages):
        trace = Trace(model, image_input(model, input_shape))
        report = traced_report(trace, card)
        return _with_times(report, [_timed(model, trace, path.parent)])
    if input_shape is not None or not card.optimization:  # without one, a loop hides the layers
        card.need_source_graph("a profile" if input_shape is None else "a profile at another input size")
    graphs, _ = stage_graphs(model, card)
    report = _with_times(staged_report(card.stages), [_timed(each.model, each.trace, path.parent) for each in graphs])
    report["notes"].append("The times are those of the rewritten graph, for one run of each network in it.")
    return report


class _Timing(NamedTuple):
    runs: int
    total_ms: float
    layer_ms: dict[str, float]


def _timed(model: onnx.ModelProto, trace: Trace, folder: Path) -> _Timing:
    """One network's times. This edits `model`."""
    layers = {layer["name"]: layer for layer in traced_report(trace, None)["layers"]}
    for number, node in enumerate(model.graph.node):
        node.name = f"<{number}>"  # fused kernels are named after a node, or after a node's output
    runs, kernels = _measure(model, trace, folder)

    times: dict[str, float] = defaultdict(float)
    for (kernel, op), ms in kernels.items():
        numbered = re.search(r"<(\d+)>", kernel)
        output = model.graph.node[int(numbered[1])].output[0] if numbered else _DECORATIONS.sub("", kernel)
        if (tensor := trace.tensors.get(output)) and tensor.varies and (layer := layers.get(tensor.buffers[0].name)):
            # onnxruntime also runs a lone BatchNormalization or Mul as a convolution.
            product = re.search("Conv|Gemm|MatMul", op) and not kernel.endswith(("_bn_nchwc", "_mul_nchwc"))
            times[(_product_before(layer, layers) if product else layer)["name"]] += ms
    return _Timing(runs, sum(kernels.values()), times)


def _with_times(report: LayerReport, timings: list[_Timing]) -> LayerReport:
    """`timings` has an entry for each stage."""
    stages = [stage["name"] for stage in report.get("stages", ())]
    for layer in report["layers"]:
        times = timings[stages.index(layer["stage"]) if stages else 0].layer_ms
        # `optimize` splits attention's one product into three.
        spent = times.get(layer["name"]) or sum(times.get(f"{layer['name']}.{role}", 0) for role in "qkv") or None
        layer["time_ms"] = spent
        layer["gflops_per_s"] = layer["flops"] / spent / 1e6 if spent and layer["flops"] else None
    timed = sorted(((layer["time_ms"] or 0, layer["name"]) for layer in report["layers"]), reverse=True)
    total = sum(timing.total_ms for timing in timings)
    report["profile"] = {
        "runs": min(timing.runs for timing in timings),
        "time_ms": total,
        "other_ms": max(0.0, total - sum(ms for ms, _ in timed)),
        "slowest": [name for ms, name in timed[:SLOWEST] if ms],
    }
    return report


def _measure(model: onnx.ModelProto, trace: Trace, folder: Path) -> tuple[int, dict[tuple[str, str], float]]:
    """The number of timed runs, and the median milliseconds for one image of each (kernel name, operator)."""
    image = trace.image
    if image.resized:
        del model.graph.value_info[:]
        for value in (*model.graph.output, *(value for value in model.graph.input if value.name == image.name)):
            value.type.tensor_type.ClearField("shape")
    with tempfile.TemporaryDirectory() as scratch:
        try:
            onnx.load_external_data_for_model(model, str(folder))
            pixels = np.random.default_rng(0).integers(0, 256, image.shape, np.uint8)
            feed = {image.name: pixels.astype(DataType(image.dtype).numpy())}
            options = open_session(model.SerializeToString()).get_session_options()  # as the server sets them
            options.enable_profiling, options.profile_file_prefix = True, f"{scratch}/profile"
            session = InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
            runs, end = -WARM_UP_RUNS, time.monotonic() + MEASURING_S
            while runs < MIN_RUNS or (runs < MAX_RUNS and time.monotonic() < end):
                session.run(None, feed)
                runs += 1
        except Exception as error:  # onnxruntime's errors share no base class
            too_old = any(not each.domain and each.version < 7 for each in model.opset_import)
            advice = "; onnxruntime needs opset 7, so profile what `convserve export` makes of it" if too_old else ""
            raise ModelError(f"the model cannot be profiled: {one_line(error)}{advice}") from None
        events = json.loads(Path(session.end_profiling()).read_bytes(), strict=False)
    samples: dict[tuple[str, str], list[float]] = defaultdict(list)
    for event in events:
        if event["name"].endswith("_kernel_time"):
            samples[event["name"].removesuffix("_kernel_time"), event["args"]["op_name"]].append(event["dur"] / 1000)
    return runs, {kernel: statistics.median(ms[-runs:]) / image.shape[0] for kernel, ms in samples.items()}


def _product_before(layer: Layer, layers: dict[str, Layer]) -> Layer:
    """A convolution that was fused with what follows it is named after that; its time is the convolution's."""
    found: Layer | None = layer
    while found and not found["macs"]:
        found = layers.get(found["inputs"][0])
    return found or layer
