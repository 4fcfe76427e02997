"""The last layer of a variant. It stays in float, so it can be fitted again to what that variant feeds it."""

import onnx_ir as ir

from convserve.imaging.decode import Pixels
from convserve.runtime.devices import Engine
from convserve_export.graph_edits import Floats, name_of, tidy, up_to
from convserve_export.optimize.inference import predict_on
from convserve_export.optimize.passes.weight_layers import answering_layers


def head_inputs(model: ir.Model, pixels: Pixels, engine: Engine = "onnxruntime") -> Floats:
    """[images, features]: what the layer that gives the logits reads, as `engine` computes it."""
    features = predict_on(engine, up_to(model, [name_of(answering_layers(model)[-1].input)]), pixels)
    return features.reshape(len(pixels), -1)


def with_head(model: ir.Model, weight: Floats, bias: Floats) -> ir.Model:
    """A copy whose last layer, a Gemm, has this `weight` [classes, features] and `bias` [classes]."""
    model = model.clone()
    answering_layers(model)[-1].store(weight, bias)
    model.graph.outputs[0].shape = ir.Shape(["N", len(bias)])
    return tidy(model)
