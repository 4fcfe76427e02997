"""`convserve.export`: all that the `export` command does, short of printing."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from convserve.errors import ModelError
from convserve.files import PathLike
from convserve.model.labels import Labels, parse_labels, read_labels
from convserve.outputs import check_output
from convserve_export.from_onnx.input_adapter import Layout
from convserve_export.resolve import export_source
from convserve_export.size import Size, parse_size
from convserve_export.spec import ExportSpec, parse_channel_values
from convserve_export.verify import Exported

if TYPE_CHECKING:
    from torch import nn

GivenLabels = PathLike | Mapping[int, str] | Mapping[str, int] | Iterable[str]


def export(
    source: "PathLike | nn.Module",
    out: PathLike,
    *,
    labels: GivenLabels | None = None,
    mean: ArrayLike | None = None,
    std: ArrayLike | None = None,
    size: int | str | tuple[int, int] | None = None,
    resize: Literal["crop", "stretch", "pad"] | None = None,
    crop_fraction: float | None = None,
    filter: Literal["bilinear", "bicubic", "lanczos"] | None = None,
    bgr: bool | None = None,
    grey: bool = False,
    weights: PathLike | None = None,
    weights_key: str | None = None,
    layout: Layout | None = None,
    output: str | None = None,
    multi_label: bool = False,
) -> Exported:
    """Write one model file with its labels and preprocessing inside, if it gives the answers of `source`.

    `source` is whatever the command takes, or a live module. That is copied, so its mode, device and weights stay as
    they are, and it needs `labels`, `size`, `mean` and `std`. `labels` is a file, the names in the order of the
    outputs, or a map between names and indices. `size` is 224, or width by height as "320x240".
    """
    out, weights = Path(out), Path(weights) if weights else None
    source = os.fspath(source) if isinstance(source, os.PathLike) else source
    places = (source, source.rpartition(":")[0]) if isinstance(source, str) else ()
    inputs = [Path(each) for each in (*places, labels, weights) if isinstance(each, str | os.PathLike)]
    check_output("--out", out, "model", [path for path in inputs if path.is_file()])
    given = ExportSpec(
        labels=None if labels is None else _labels(labels),
        size=None if size is None else _size(size),
        channels=1 if grey else None,
        resize=resize,
        crop_fraction=crop_fraction,
        filter=filter,
        mean=None if mean is None else parse_channel_values("--mean", _as_text(mean)),
        std=None if std is None else parse_channel_values("--std", _as_text(std)),
        bgr=bgr,
        multi_label=multi_label or None,
    )
    return export_source(source, out, given, weights, weights_key, layout, output)


def _labels(labels: GivenLabels) -> Labels:
    if isinstance(labels, str | os.PathLike):
        return read_labels(Path(labels))
    if isinstance(labels, Mapping):
        try:
            return parse_labels(json.dumps({str(key): value for key, value in labels.items()}, default=int), ".json")
        except ValueError as error:
            raise ModelError(f"cannot read the labels: {error}") from None
    if isinstance(labels, set | frozenset) or not (names := list(map(str, labels))):
        raise ModelError("the labels are empty or have no order; give a list, in the order of the network's outputs")
    return Labels(names)


def _size(size: int | str | tuple[int, int]) -> Size:
    """PyTorch writes a pair as height and width, and Pillow the other way round, so a pair must be square."""
    if isinstance(size, tuple | list):
        if len(set(size)) != 1:
            raise ModelError(f'size is {size}, which could be either way round; give width by height, as in "320x240"')
        size = size[0]
    return parse_size(str(size))


def _as_text(values: Any) -> str:
    return values if isinstance(values, str) else ",".join(map(str, np.ravel(values).tolist()))
