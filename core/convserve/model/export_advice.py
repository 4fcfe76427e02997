"""The `convserve export` command that turns another tool's ONNX file into a model file."""

import shlex
from pathlib import Path

from onnx import TensorProto

from convserve.errors import ModelError
from convserve.model.file import read_model


def export_advice(path: Path) -> str:
    """What to do about `path`. It ends in a command that a shell can run as it is."""
    words = ["convserve", "export", str(path.absolute() if str(path).startswith("-") else path)]
    words += ["--out", f"exported/{path.stem}.onnx", "--labels", "labels.txt", "--resize", "crop"]
    try:
        graph = read_model(path).graph
    except ModelError:  # it was replaced meanwhile
        return f"run: {shlex.join(words)}"
    stored = {weight.name for weight in graph.initializer}
    for value in [value for value in graph.input if value.name not in stored][:1]:
        declared = value.type.tensor_type
        sizes = [dim.dim_value for dim in declared.shape.dim[1:]]
        if not sizes or min(sizes) <= 0:
            words += ["--size", "224"]
        if declared.elem_type not in (TensorProto.UINT8, TensorProto.INT8):
            channels = 3 if 3 in sizes or not sizes else 1 if 1 in sizes or len(sizes) == 2 else 3
            words += ["--mean", ",".join("0" * channels), "--std", ",".join("1" * channels)]
    return (
        "list its classes in labels.txt, one a line, change the preprocessing here to what it was trained with, "
        f"and run: {shlex.join(words)}"
    )
