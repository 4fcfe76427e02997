"""A graph without its weights: all that a report needs, and small enough for a model's card."""

import base64
import math
import zlib

import onnx

from convserve.errors import ModelError
from convserve.model.card import METADATA_KEY
from convserve.model.file import ModelSource, read_model

_MOST_FLOATS = 16  # a longer tensor is a weight; a shorter one may be the scales of a Resize
_MOST_BYTES = 2**26


def outline_of(source: ModelSource) -> str:
    model = read_model(source)
    stored = [*model.graph.initializer, *(each.t for node in model.graph.node for each in node.attribute)]
    for tensor in stored:
        if tensor.data_type != onnx.TensorProto.INT64 and math.prod(tensor.dims) > _MOST_FLOATS:
            bare = onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
            bare.data_location = onnx.TensorProto.EXTERNAL
            tensor.CopyFrom(bare)
    onnx.helper.set_model_props(model, {METADATA_KEY: ""})  # the key alone tells the input's layout
    return base64.b64encode(zlib.compress(model.SerializeToString())).decode()


def read_outline(text: str) -> onnx.ModelProto:
    try:
        return read_model(zlib.decompressobj().decompress(base64.b64decode(text), _MOST_BYTES))
    except (ValueError, zlib.error, ModelError):
        raise ModelError("the model has a broken model card: a stage's graph cannot be read") from None
