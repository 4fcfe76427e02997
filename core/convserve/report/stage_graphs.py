"""The networks in a model file as they run, each beside the layers that the file's report lists for it."""

import re
from functools import cached_property

import onnx

from convserve.model.card import ModelCard
from convserve.model.subgraphs import CascadeRule, extract, split_cascade
from convserve.report.graph import Step, image_input
from convserve.report.layers import traced_report
from convserve.report.outline import read_outline
from convserve.report.schema import Layer
from convserve.report.staged import staged_report
from convserve.report.trace import Trace

_PREFIX = re.compile("^(first|second)/")  # keeps the names of a cascade's stages apart


class StageGraph:
    """`model` goes from the file's input to this network's probabilities. Rewrites keep a layer's name."""

    def __init__(self, model: onnx.ModelProto, card: ModelCard, position: int = 0) -> None:
        self.model, self._card, self._position = model, card, position
        self.name = card.stages[position].name if card.stages else None

    @cached_property
    def trace(self) -> Trace:
        return Trace(self.model, image_input(self.model, None))

    @cached_property
    def layers(self) -> list[Layer]:
        if not self._card.stages:
            return traced_report(self.trace, self._card)["layers"]
        layers = staged_report([self._card.stages[self._position]])["layers"]
        return [{**layer, "stage": str(self.name)} for layer in layers] if self._card.is_cascade else layers

    @cached_property
    def steps(self) -> dict[str, Step]:
        """By the layer's name, which for a node that had none is its output's."""
        by_output = {_PREFIX.sub("", step.node.output[0]): step for step in self.trace.steps}
        return by_output | {step.name: step for step in self.trace.steps}

    def source_front(self, layer: str) -> onnx.ModelProto | None:
        """The source up to a layer before its first weights, such as the normalisation that a rewrite folded away."""
        if not self._card.stages or not (outline := self._card.stages[self._position].graph):
            return None
        source = read_outline(outline)
        outputs = [node.output[0] for node in source.graph.node if layer in (node.name, node.output[0])]
        front = extract(source, outputs[:1])
        has_weights = any(each.data_location == onnx.TensorProto.EXTERNAL for each in front.graph.initializer)
        sees_the_input = image_input(source, None).shape[1:] == self._card.resize.shape
        return front if outputs and sees_the_input and not has_weights else None


def stage_graphs(model: onnx.ModelProto, card: ModelCard) -> tuple[list[StageGraph], CascadeRule | None]:
    """The one network, or a cascade's two and the rule that joins them. This edits `model`."""
    if not card.is_cascade:
        return [StageGraph(model, card)], None
    first, rule, second = split_cascade(model)
    for part in (first, second):
        part.metadata_props.extend(model.metadata_props)
        for node in part.graph.node:
            node.name = _PREFIX.sub("", node.name)
    return [StageGraph(first, card), StageGraph(second, card, 1)], rule
