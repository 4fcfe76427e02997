"""PyTorch to ONNX. Nothing is written until onnxruntime has given PyTorch's answers."""

import ast
import contextlib
import copy
import logging
import warnings
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from convserve.card import INPUT_NAME, OUTPUT_NAME, ModelCard
from convserve.classifier import Classifier
from convserve.errors import ModelError
from convserve.files import replacing
from convserve.images import Pixels
from convserve.model_file import save_model
from convserve_export.source import Normalise, Source

CHECKED_BATCH_SIZES = (1, 3, 8)  # none is the size that is traced
# On log probabilities, as a confident model hides a wrong logit behind probabilities of 0 and 1.
# Float32 rounding alone gives about 1e-5.
TOLERANCE = 5e-3


class _Deployable(nn.Module):
    def __init__(self, source: Source) -> None:
        super().__init__()
        self.normalise = Normalise(source.mean, source.std)
        self.network = copy.deepcopy(source.network).to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]

    def forward(self, image: Tensor) -> Tensor:
        # contiguous() adds nothing to the graph, but channels-last strides would be traced as extra Gathers.
        probabilities: Tensor = self.network(self.normalise(image).contiguous()).softmax(dim=1)
        return probabilities


def export(source: Source, out: Path) -> float:
    """Write `source` as a model file, and return the largest difference from PyTorch in any log probability."""
    module = _Deployable(source).eval()
    provenance = {
        **source.card.provenance,
        "parameters": sum(parameter.numel() for parameter in source.network.parameters()),
        "exported_with": f"convserve {version('convserve')}, torch {torch.__version__}",
    }
    card = source.card.model_copy(update={"provenance": provenance})
    model = _trace(module, card)
    with replacing(out) as draft:
        save_model(model, card, draft)
        try:
            return _compare(module, Classifier(draft, "cpu"))
        except ModelError as error:
            raise ModelError(f"{out} was not written: {str(error).replace(draft.name, 'the ONNX model')}") from None


def _trace(module: nn.Module, card: ModelCard) -> onnx.ModelProto:
    example = torch.zeros(2, *card.resize.shape, dtype=torch.uint8)  # a batch of 1 would be taken for a constant
    try:
        with _quiet_exporter():
            program = torch.onnx.export(
                module,
                (example,),
                input_names=[INPUT_NAME],
                output_names=[OUTPUT_NAME],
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


def _compare(module: nn.Module, exported: Classifier) -> float:
    images = _probe_images(max(CHECKED_BATCH_SIZES), exported.card.resize.shape)
    with torch.inference_mode():
        # One at a time, so that an answer which depends on its batch-mates shows as a difference.
        expected = np.concatenate([module(torch.from_numpy(image[None])).numpy() for image in images])
    worst = 0.0
    for size in CHECKED_BATCH_SIZES:
        found = exported.run(images[-size:])
        difference = float(np.abs(np.log(found + 1e-12) - np.log(expected[-size:] + 1e-12)).max())
        if not difference <= TOLERANCE:
            raise ModelError(
                f"at batch size {size}, ONNX and PyTorch differ by {difference:.3g} in a log probability; "
                f"the limit is {TOLERANCE:g}"
            )
        worst = max(worst, difference)
    return worst


def _probe_images(count: int, shape: tuple[int, int, int]) -> Pixels:
    """Distinct pictures with detail at several scales: plain noise looks all alike to a deep network."""
    height, width, channels = shape
    random = np.random.default_rng(0)
    images = np.zeros((count, *shape))
    for cells in (2, 8, 32, max(height, width)):
        grid = random.random((count, cells, cells, channels))
        images += grid[:, np.arange(height) * cells // height][:, :, np.arange(width) * cells // width]
    return np.clip(128 + 110 * (images - 2), 0, 255).astype(np.uint8)


@contextlib.contextmanager
def _quiet_exporter() -> Iterator[None]:
    """PyTorch's exporter warns about its own internals; the comparison afterwards is what counts."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
