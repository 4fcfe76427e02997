"""Reading an ONNX file, and writing a graph and its card as one model file."""

import os
from pathlib import Path

import onnx
import onnx.inliner

from convserve.errors import ModelError, one_line
from convserve.model.card import METADATA_KEY, ModelCard

ModelSource = str | os.PathLike[str] | bytes


def read_model(source: ModelSource) -> onnx.ModelProto:
    """The model with its functions inlined. Weights in an external data file stay there."""
    name = "the model" if isinstance(source, bytes) else os.fspath(source)
    if not isinstance(source, bytes) and not Path(source).is_file():
        raise ModelError(f"{name} is not a file")
    content = source if isinstance(source, bytes) else Path(source).read_bytes()
    try:
        model = onnx.load_model_from_string(content)
        if model.functions:
            model = onnx.inliner.inline_local_functions(model)
    except Exception as error:  # protobuf's and onnx's errors share no base class
        raise ModelError(f"{name} is not an ONNX model: {one_line(error)}") from None
    if not model.graph.node:
        raise ModelError(f"{name} is not an ONNX model: it holds no operators")
    texts = [value.name for value in model.graph.input] + [weight.name for weight in model.graph.initializer]
    texts += [text for node in model.graph.node for text in (node.name, node.op_type, node.domain, *node.output)]
    if not all(isinstance(text, str) for text in texts):  # protobuf gives bytes for what it cannot decode
        raise ModelError(f"{name} is damaged: it holds a name that is not UTF-8")
    return model


def read_card(model: onnx.ModelProto) -> ModelCard | None:
    """None for another tool's file."""
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    return ModelCard.from_metadata(metadata, "the model") if METADATA_KEY in metadata else None


def save_model(model: onnx.ModelProto, card: ModelCard, path: Path) -> None:
    """Put `card` into `model` and write it, weights included. Callers write to a `convserve.files.replacing` path."""
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    onnx.helper.set_model_props(model, metadata | {METADATA_KEY: card.model_dump_json(exclude_none=True)})
    path.write_bytes(model.SerializeToString())
