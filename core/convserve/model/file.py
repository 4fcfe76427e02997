"""Writing an ONNX graph and its card as one model file."""

from pathlib import Path

import onnx

from convserve.model.card import METADATA_KEY, ModelCard


def save_model(model: onnx.ModelProto, card: ModelCard, path: Path) -> None:
    """Put `card` into `model` and write it, weights included. Callers write to a `convserve.files.replacing` path."""
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    onnx.helper.set_model_props(model, metadata | {METADATA_KEY: card.model_dump_json(exclude_none=True)})
    path.write_bytes(model.SerializeToString())
