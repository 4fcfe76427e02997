"""The `convserve export` command that turns another tool's ONNX file into a model file."""

import math
import shlex
from collections.abc import Sequence
from pathlib import Path

from onnx import GraphProto, TensorProto

from convserve.errors import ModelError
from convserve.model.file import read_model


def export_advice(path: Path) -> str:
    """What to do about `path`. It ends in a command that a shell can run as it is."""
    words = ["convserve", "export", str(path.absolute() if str(path).startswith("-") else path)]
    words += ["--out", f"exported/{path.stem}.onnx", "--resize", "crop"]
    try:
        graph = read_model(path).graph
    except ModelError:  # it was replaced meanwhile
        return f"run: {shlex.join(words)}"
    has_labels = bool(class_names(graph))
    words += [] if has_labels else ["--labels", "labels.txt"]
    stored = {weight.name for weight in graph.initializer}
    for value in [value for value in graph.input if value.name not in stored][:1]:
        declared = value.type.tensor_type
        sizes = [dim.dim_value for dim in declared.shape.dim[1:]]
        channels = 3 if 3 in sizes or not sizes else 1 if 1 in sizes or len(sizes) == 2 else 3
        if is_flat([None, *(size or None for size in sizes)]):
            side, channels = flat_image(math.prod(sizes)) or (224, 3)
            words += ["--size", str(side), *(["--layout", "nchw"] if channels == 3 else [])]
        elif not sizes or min(sizes) <= 0:
            words += ["--size", "224"]
        if declared.elem_type not in (TensorProto.UINT8, TensorProto.INT8):
            words += ["--mean", ",".join("0" * channels), "--std", ",".join("1" * channels)]
    first = "" if has_labels else "list its classes in labels.txt, one a line, "
    return f"{first}change the preprocessing here to what it was trained with, and run: {shlex.join(words)}"


def class_names(graph: GraphProto) -> list[str]:
    """Those in a ZipMap, or in another ONNX-ML operator, in the order of the scores. Most graphs have none."""
    for node in reversed(graph.node):
        for names in node.attribute:
            if names.name.startswith("classlabels_") and (names.strings or names.ints):
                return [name.decode(errors="replace") for name in names.strings] or list(map(str, names.ints))
    return []


def is_flat(dims: Sequence[int | None]) -> bool:
    """Whether an input of this shape takes each image as one row of values, as [N, 784] and [N, 1, 784] do."""
    sizes = [dim for dim in dims[1:] if dim != 1]
    return len(dims) == 2 or (len(sizes) == 1 and (sizes[0] or 0) > 3)


def flat_image(values: int) -> tuple[int, int] | None:
    """The side and channels of the square image that has this many values, if there is one."""
    squares = ((math.isqrt(values // channels), channels) for channels in (1, 3))
    return next(((side, channels) for side, channels in squares if 0 < side * side * channels == values), None)
