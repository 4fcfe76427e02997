"""The report as text for people, and as rows for CSV."""

import textwrap
from collections.abc import Callable, Iterator, Sequence

from rich.cells import cell_len, set_cell_size

from convserve.report.graph import sizes
from convserve.report.schema import Layer, LayerReport
from convserve.terminal import printable

CSV_COLUMNS = list(Layer.__annotations__)
MIN_NAME_WIDTH = 12
MAX_OP_WIDTH = 13

Column = tuple[str, Callable[[Layer], str]]


def csv_rows(report: LayerReport) -> Iterator[list[object]]:
    """One row of CSV_COLUMNS for each layer. Sizes are written as 3x32x32, and padding as before+after."""
    for layer in report["layers"]:
        cells = {**layer, "padding": _padding(layer)}
        yield [_csv_cell(cells.get(column)) for column in CSV_COLUMNS]


def table(report: LayerReport, width: int) -> Iterator[str]:
    """One line for each layer, with names cut to fit `width`, then the summary."""
    columns: list[Column] = [
        ("output", lambda layer: sizes(layer["output_shape"])),
        ("kernel", _kernel),
        ("parameters", lambda layer: _count(layer["parameters"])),
        ("MACs", lambda layer: _count(layer["macs"])),
    ]
    if "profile" in report:
        columns += [
            ("ms", lambda layer: "" if (ms := layer["time_ms"]) is None else f"{ms:.3f}"),
            ("GFLOP/s", lambda layer: f"{rate:.1f}" if (rate := layer["gflops_per_s"]) else ""),
        ]
    else:
        columns += [
            ("elem. ops", lambda layer: _count(layer["elementwise"])),
            ("field", lambda layer: _square(layer["receptive_field"])),
        ]
    layers = report["layers"]
    names = _short_names(layers)
    grid = [
        ["layer", *names],
        ["op", *(_op(layer) for layer in layers)],
        *([title, *map(cell, layers)] for title, cell in columns),
    ]
    widths = [max(map(cell_len, column)) for column in grid]
    widths[0] = min(widths[0], max(MIN_NAME_WIDTH, width - sum(size + 2 for size in widths[1:])))
    stage = None
    for layer, (name, op, *numbers) in zip([None, *layers], zip(*grid, strict=True), strict=True):
        if layer and layer.get("stage") != stage:
            stage = layer.get("stage")
            yield f"[stage {printable(stage)}]"
        cells = [cell.rjust(size) for cell, size in zip(numbers, widths[2:], strict=True)]
        yield "  ".join([_fitted(name, widths[0]), set_cell_size(op, widths[1]), *cells]).rstrip()
    yield ""
    remarks = [f"{name}: {note}." for name, layer in zip(names, layers, strict=True) for note in layer["notes"]]
    yield from _wrapped([*_summary(report), *remarks], width)


def details(report: LayerReport, width: int) -> Iterator[str]:
    """A paragraph for each layer with all that is known of it, then the summary."""
    for layer in report["layers"]:
        stage = f"[{layer['stage']}] " if "stage" in layer else ""
        shapes = f"{sizes(layer['input_shape'])} -> {sizes(layer['output_shape'])}"
        yield from _wrapped([f"{stage}{layer['name']} ({layer['op']}): {shapes}"], width)
        yield from _wrapped([*_facts(layer), *layer["notes"]], width, indent="  ")
    yield ""
    yield from _wrapped(list(_summary(report)), width)


def _facts(layer: Layer) -> Iterator[str]:
    if "kernel" in layer:
        groups = f", groups {layer['groups']}" if "groups" in layer else ""
        yield (
            f"kernel {sizes(layer['kernel'])}, stride {sizes(layer['stride'])}, padding {_padding(layer)}, "
            f"dilation {sizes(layer['dilation'])}{groups}"
        )
        yield f"size {'; '.join(dict.fromkeys(layer['formula']))}"
    if "dense_parameters" in layer:
        yield (
            f"{layer['parameters']:,} parameters, against {layer['unshared_parameters']:,} without sharing "
            f"and {layer['dense_parameters']:,} for a dense layer"
        )
    elif layer["parameters"]:
        yield f"{layer['parameters']:,} parameters"
    counts = {"MACs": layer["macs"], "FLOPs": layer["flops"], "element-wise operations": layer["elementwise"]}
    if any(count != 0 for count in counts.values()):
        yield ", ".join(f"{_count(count)} {unit}" for unit, count in counts.items() if count != 0)
    weights = f"weights {_bytes(layer['weight_bytes'])}, " if layer["weight_bytes"] else ""
    yield (
        f"{weights}output {_bytes(layer['activation_bytes'])}, receptive field {sizes(layer['receptive_field'])}, "
        f"cumulative stride {sizes(layer['cumulative_stride'])}"
    )
    if ms := layer.get("time_ms"):
        yield f"{ms:.3f} ms" + (f", {rate:.1f} GFLOP/s" if (rate := layer["gflops_per_s"]) else "")


def _summary(report: LayerReport) -> Iterator[str]:
    totals = report["totals"]
    source = totals["source_parameters"]
    in_source = f" ({source:,} in the source)" if source not in (None, totals["parameters"]) else ""
    yield f"Input         {sizes(report['input_shape'])}"
    yield f"Parameters    {totals['parameters']:,}{in_source}"
    yield f"MACs          {totals['macs']:,} for one image, in convolutions and matrix products, without bias"
    yield f"FLOPs         {totals['flops']:,} (2 x MACs)"
    yield f"Element-wise  {totals['elementwise']:,} operations"
    yield f"Weights       {_bytes(totals['weight_bytes'])}"
    yield f"Activations   {_bytes(totals['peak_activation_bytes'])} at the peak"
    for stage in report.get("stages", []):
        yield f"Stage         {stage['name']}: {stage['totals']['macs']:,} MACs on {stage['share']:.1%} of images"
    if "expected_macs" in report:
        yield f"Expected      {report['expected_macs']:,} MACs, {report['expected_flops']:,} FLOPs for one image"
    if profile := report.get("profile"):
        yield (
            f"Time          {profile['time_ms']:.3f} ms on one core (median of {profile['runs']} runs), "
            f"{profile['other_ms']:.3f} ms of it outside the layers"
        )
        named = zip(_short_names(report["layers"]), report["layers"], strict=True)
        shares = {  # where two stages have a layer of one name, the slower counts
            layer["name"]: f"{name} {(layer['time_ms'] or 0) / (profile['time_ms'] or 1):.0%}"
            for name, layer in sorted(named, key=lambda pair: pair[1]["time_ms"] or 0)
        }
        yield f"Slowest       {', '.join(shares[name] for name in profile['slowest'])}"
    yield from report["notes"]


def _short_names(layers: list[Layer]) -> list[str]:
    """Module names where known, without a scope that all share, such as a Keras model's own name."""
    names = [printable(layer["module"] or layer["name"]) for layer in layers]
    scopes = {name[: name.find("/") + 1] for name in names}
    return [name.removeprefix(*scopes) for name in names] if len(scopes) == 1 else names


def _wrapped(lines: Sequence[str], width: int, indent: str = "") -> Iterator[str]:
    for line in lines:
        yield from textwrap.wrap(printable(line), width, initial_indent=indent, subsequent_indent=indent + "    ")


def _fitted(name: str, width: int) -> str:
    """`name` in exactly `width` cells. A long one keeps its end, which tells it from its neighbours."""
    if cell_len(name) > width:
        name = "..." + set_cell_size(name[::-1], width - 3)[::-1]
    return set_cell_size(name, width)


def _op(layer: Layer) -> str:
    op = printable(layer["op"]).rpartition(".")[2].replace("Normalization", "Norm").replace("Average", "Avg")
    return op if len(op) <= MAX_OP_WIDTH else f"{op[: MAX_OP_WIDTH - 3]}..."


def _kernel(layer: Layer) -> str:
    if "kernel" not in layer:
        return ""
    return sizes(layer["kernel"]) + (f"/{_square(layer['stride'])}" if max(layer["stride"]) > 1 else "")


def _padding(layer: Layer) -> str:
    return "x".join(f"{low}" if low == high else f"{low}+{high}" for low, high in layer.get("padding", []))


def _square(shape: list[int] | None) -> str:
    return sizes(shape[:1] if shape and len(set(shape)) == 1 else shape)


def _count(count: int | None) -> str:
    return "?" if count is None else f"{count:,}" if count else ""


def _bytes(count: int | None) -> str:
    if count is None:
        return "?"
    return f"{count / 1e6:,.1f} MB" if count >= 10**6 else f"{count / 1e3:.1f} kB" if count >= 1000 else f"{count} B"


def _csv_cell(value: object) -> object:
    if isinstance(value, list):
        return "; ".join(value) if all(isinstance(item, str) for item in value) else sizes(value)
    return "" if value is None else value
