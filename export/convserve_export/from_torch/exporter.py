"""PyTorch to ONNX. Nothing is written until onnxruntime has given PyTorch's answers."""

import ast
import contextlib
import copy
import logging
import warnings
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from pathlib import Path

import onnx
import onnx_ir as ir
import torch
from torch import Tensor, nn

from convserve.errors import ModelError, one_line
from convserve.imaging.decode import Pixels
from convserve.model.card import INPUT_NAME, ModelCard
from convserve_export.from_onnx.output_adapter import OutputAdapter, score_widths, separate_heads
from convserve_export.from_torch.source import Normalise, TorchSource
from convserve_export.graph_edits import Floats, tidy
from convserve_export.size import format_size, swap_advice
from convserve_export.spec import describe_input
from convserve_export.verify import Exported, probe_images, write_checked


class _Deployable(nn.Module):
    def __init__(self, source: TorchSource) -> None:
        super().__init__()
        self.normalise = Normalise(source.mean, source.std)
        self.network = _copy(source.network).to("cpu", torch.float32, memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        self.bgr = source.bgr
        self.classes = len(source.card.labels)

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        """Scores, as [N, width]. Of several results the logits count, or else the first; all, if they may be heads."""
        planes = self.normalise(image)
        # contiguous() adds nothing to the graph, but channels-last strides would be traced as extra Gathers.
        result = self.network((planes[:, [2, 1, 0]] if self.bgr else planes).contiguous())
        if isinstance(result, Mapping):
            result = result["logits"] if "logits" in result else list(result.values())
        results = list(result) if isinstance(result, tuple | list) else [result]
        widths = [each.shape[1:].numel() for each in results if isinstance(each, Tensor) and each.ndim]
        if len(widths) < len(results) or sum(widths) != self.classes:
            results = results[:1]
        return tuple(each if each.ndim == 2 else each.reshape(planes.shape[0], -1) for each in results)


def _copy(network: nn.Module) -> nn.Module:
    """A live network may hold results of its last step, as weight_norm does, which deepcopy would refuse."""
    held = (value for module in network.modules() for value in vars(module).values() if isinstance(value, Tensor))
    return copy.deepcopy(network, {id(value): value.detach().clone() for value in held if not value.is_leaf})


def export(source: TorchSource, out: Path) -> Exported:
    """Write `source` as a model file, if that gives PyTorch's answers."""
    module, pixels = _Deployable(source).eval(), probe_images(source.card.resize.shape)
    runs, model = _probe(module, pixels), ir.from_proto(_trace(module, source.card))
    heads = separate_heads(model.graph, score_widths(model.graph, runs[0]), source.card)
    adapter = OutputAdapter.of(model.graph, heads or [0], runs, source.card)
    adapter.attach(model.graph)
    provenance = {
        **source.card.provenance,
        "parameters": sum(parameter.numel() for parameter in source.network.parameters()),
        "exported_with": f"convserve {version('convserve')}, torch {torch.__version__}",
    }
    card = source.card.model_copy(update={"provenance": provenance, "multi_label": adapter.ending.multi_label})
    notes = [*describe_input(card.resize, source.mean, source.std, source.bgr, source.taken), adapter.describe()]
    return write_checked(ir.to_proto(tidy(model)), card, adapter.reference("PyTorch", pixels), out, notes)


@torch.no_grad()
def _probe(module: _Deployable, pixels: Pixels) -> list[list[Floats]]:
    """The network's results for each image alone."""
    images = torch.from_numpy(pixels)
    try:
        return [[result.numpy() for result in module(image[None])] for image in images]
    except Exception as error:  # the network is someone else's code
        size, advice = (pixels.shape[2], pixels.shape[1]), "see --size and --grey"
        with contextlib.suppress(Exception):
            module(images[:1].transpose(1, 2))
            advice = swap_advice(size) if size[0] != size[1] else advice
        raise ModelError(f"the network fails on a {format_size(size)} image ({one_line(error)}); {advice}") from error


def _trace(module: nn.Module, card: ModelCard) -> onnx.ModelProto:
    example = torch.zeros(2, *card.resize.shape, dtype=torch.uint8)  # a batch of 1 would be taken for a constant
    try:
        with _quiet_exporter():
            program = torch.onnx.export(
                module,
                (example,),
                input_names=[INPUT_NAME],
                dynamic_shapes=({0: torch.export.Dim("N")},),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise ModelError(f"PyTorch cannot export this network: {cause}") from error
    assert program is not None
    model: onnx.ModelProto = program.model_proto
    _name_nodes_after_modules(model.graph)
    return model


def _name_nodes_after_modules(graph: onnx.GraphProto) -> None:
    """Name each node as PyTorch does ("layer1.0.conv1"), and drop the exporter's notes, which hold local paths."""
    taken: set[str] = set()
    for node in graph.node:
        notes = {entry.key: entry.value for entry in node.metadata_props}
        scopes = ast.literal_eval(notes.get("pkg.torch.onnx.name_scopes", "[]"))
        module = scopes[-2] if len(scopes) > 1 else ""
        if node.op_type == "Conv" and node.input[1].endswith(".weight"):  # not after the batch norm folded into it
            module = node.input[1].removesuffix(".weight")
        module = module.removeprefix("network").lstrip(".")
        candidates = (module, f"{module}/{node.op_type}".lstrip("/"), f"{module}/{node.name}")
        node.name = next(name for name in candidates if name and name not in taken)
        taken.add(node.name)
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("metadata_props")
        part.ClearField("doc_string")


@contextlib.contextmanager
def _quiet_exporter() -> Iterator[None]:
    """PyTorch's exporter warns about its own internals; the comparison afterwards is what counts."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
