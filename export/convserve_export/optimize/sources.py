"""The networks that `optimize` starts from, out of any model file: a plain one, or one that was optimised before."""

import copy
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir

from convserve.errors import ModelError, one_line
from convserve.features.graph import keep_outputs
from convserve.model.card import METADATA_KEY, ModelCard, Stage
from convserve.model.file import ModelSource
from convserve.model.subgraphs import CascadeRule
from convserve.report.stage_graphs import stage_graphs
from convserve.runtime.classifier import Classifier
from convserve_export.from_onnx.old_operators import replace_experimental
from convserve_export.graph_edits import editable, tidy
from convserve_export.optimize.variants import Network, Variant, stage_of, variants_of

AS_GIVEN = "as given"
_OLDEST_OPSET = 18  # the passes write their nodes in this form


@dataclass
class Part:
    """One network, with its probabilities as its only output."""

    name: str
    model: ir.Model
    origin: ModelSource | Stage  # its file, or its entry in the card of a file that was rewritten

    @property
    def is_finished(self) -> bool:
        """Whether it went through int8 or fp16 before. Rounding it again would only add to the error."""
        return isinstance(self.origin, Stage) and any(
            weight.dtype in (ir.DataType.INT8, ir.DataType.FLOAT16) for weight in self.model.graph.initializers.values()
        )

    def variants(self, network: Network, tolerance: float | None, exact_only: bool = False) -> list[Variant]:
        if self.is_finished:
            return [Variant(AS_GIVEN, self.model, exact=True)]
        return variants_of(network, tolerance, exact_only)

    def stage(self, share: float = 1.0) -> Stage:
        if isinstance(self.origin, Stage):
            return self.origin.model_copy(update={"name": self.name, "share": share})
        return stage_of(self.name, self.origin, share)


@dataclass
class Source:
    path: Path
    card: ModelCard
    whole: ir.Model  # all of it, with its probabilities as its only output
    parts: list[Part]
    rule: CascadeRule | None  # if it is a cascade

    @property
    def is_for_cpus(self) -> bool:
        """Whether it is a cascade or in int8, both of which are slow on a GPU."""
        return bool(self.card.stages) and (
            self.rule is not None or any(node.op_type == "DequantizeLinear" for node in self.whole.graph)
        )

    def as_variant(self) -> Variant:
        return Variant(AS_GIVEN, self.whole, exact=True, stages=self.card.stages if self.rule else None)


def load_sources(paths: list[Path]) -> list[Source]:
    """The models at one opset, so that their networks can share a graph."""
    cards = [Classifier(path, "cpu", engine="onnxruntime").card for path in paths]
    protos = [onnx.load(path) for path in paths]
    opset = max(_OLDEST_OPSET, *(each.version for proto in protos for each in proto.opset_import if not each.domain))
    return [_source(*each, opset) for each in zip(paths, cards, protos, strict=True)]


def _source(path: Path, card: ModelCard, proto: onnx.ModelProto, opset: int) -> Source:
    if card.stages and any(node.op_type == "Loop" for node in proto.graph.node):
        raise ModelError(f"{path} loops over its images, which hides its layers; give its source an open batch size")
    keep_outputs(proto)
    whole = ir.from_proto(copy.deepcopy(proto)) if card.is_cascade else None
    graphs, rule = stage_graphs(proto, card)
    try:
        models = [_at_opset(graph.model, opset) for graph in graphs]
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        cause = one_line(error)
        raise ModelError(f"{path} cannot be converted to opset {opset} ({cause}); export it again") from None
    for model in models:  # so that the report of an edited copy is its own, and not that of the stages
        model.metadata_props[METADATA_KEY] = card.model_dump_json(exclude={"stages"}, exclude_none=True)
    parts = [Part(stage.name, model, stage) for stage, model in zip(card.stages or (), models, strict=False)]
    return Source(path, card, whole or models[0], parts or [Part(path.name, models[0], path)], rule)


def _at_opset(proto: onnx.ModelProto, opset: int) -> ir.Model:
    model = editable(proto)
    if model.opset_imports[""] == opset:
        return model
    replace_experimental(model.graph)  # files of earlier releases hold them
    return editable(ir.to_proto(tidy(model)), opset)
