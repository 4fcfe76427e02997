"""The views into one model. Opening them reads the model file again, so nothing here touches plain predictions."""

from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from convserve.errors import UnavailableViewError, UnknownLayerError
from convserve.explain.filters import as_images
from convserve.explain.heat_maps import ClassActivation, HeatMap, occlusion, open_part, over_whole_image
from convserve.explain.tokens import token_maps
from convserve.imaging.decode import Pixels
from convserve.model.card import INPUT_NAME, OUTPUT_NAME
from convserve.model.file import read_model
from convserve.report import Layer
from convserve.report.graph import Step
from convserve.report.stage_graphs import StageGraph, stage_graphs
from convserve.runtime.cascade import margins
from convserve.runtime.classifier import Classifier
from convserve.runtime.session import InferenceSession, open_session

Floats = NDArray[np.float32]


class Inspector:
    """For one thread at a time. Pixels are uint8 [H, W, C], as `to_pixels` gives them.

    `stage` names one network of a cascade, as the report does. By default it is the first that has what is asked for.
    """

    def __init__(self, classifier: Classifier) -> None:
        self._classifier = classifier
        self._card = classifier.card
        self._stages, self._rule = stage_graphs(read_model(classifier.path), self._card)
        self._activations: dict[StageGraph, ClassActivation | None] = {}
        self._last_part: tuple[tuple[StageGraph, str], InferenceSession] | None = None

    def heat_map(self, pixels: Pixels, index: int) -> tuple[Literal["class_activation", "occlusion"], HeatMap]:
        """The method that was used, and the heat for class `index`, scaled to run from 0 to 1."""
        stage = self._answering_stage(pixels)
        if stage not in self._activations:
            self._activations[stage] = ClassActivation.of(stage.model, stage.trace)
        if not (activation := self._activations[stage]):
            return "occlusion", unit_range(occlusion(self._classifier, pixels, index))
        heat, front = activation(pixels, index), stage.trace.steps[0]
        if self._rule and front.op == "Slice":
            heat = over_whole_image(heat, front.outputs[0].dims[1:3], pixels.shape[:2])
        return "class_activation", unit_range(heat)

    def filters(self, stage: str | None = None) -> tuple[str, Floats]:
        """The name of the first 2-D convolution, and its filters as [filters, height, width, channels]."""
        for graph, layer in self._layers(stage):
            if layer["op"] == "Conv" and len(layer.get("kernel", ())) == 2:
                blank = np.zeros(self._card.resize.shape, np.uint8)
                return layer["name"], as_images(self._value_of(graph, _step(graph, layer).node.input[1], blank), layer)
        raise UnavailableViewError("this model has no convolution, so it has no filters")

    def feature_maps(self, pixels: Pixels, name: str, stage: str | None = None) -> tuple[Layer, Floats]:
        """A layer's entry in the report, and its output as [maps, rows, columns].

        An output that is no grid over the image, such as a vector or a list of tokens, is one map.
        """
        for graph, layer in self._layers(stage):
            if layer["name"] == name:
                if name not in graph.steps and (front := graph.source_front(name)):
                    output = open_session(front.SerializeToString()).run(None, {INPUT_NAME: pixels[None]})[0]
                    return layer, _as_maps(output.astype(np.float32), layer)
                step = _step(graph, layer)
                if (layer["op"], step.op) == ("Conv", "MatMul"):  # a stem as a product, then its bias, then planes
                    step = graph.trace.steps[graph.trace.steps.index(step) + 2]
                return layer, _as_maps(self._value_of(graph, step.node.output[0], pixels), layer)
        raise UnknownLayerError(f"the model has no layer called {name[:100]!r}; its report lists them")

    def token_maps(self, layer: Layer, maps: Floats) -> tuple[Literal["tokens", "attention"], Floats] | None:
        """What `feature_maps` gave, on the grid of a transformer's patches. None if it is not a list of tokens."""
        layers = [each for _, each in self._layers(layer.get("stage"))]
        return token_maps(maps, layer, layers[: layers.index(layer)])

    def heat_map_stage(self, pixels: Pixels) -> str | None:
        """The stage of a cascade whose class activation `heat_map` gives."""
        return self._answering_stage(pixels).name if self._rule else None

    def _layers(self, stage: str | None) -> list[tuple[StageGraph, Layer]]:
        if not (graphs := [graph for graph in self._stages if stage in (None, graph.name)]):
            raise UnknownLayerError(f"the model has no stage called {str(stage)[:100]!r}; its report lists them")
        return [(graph, layer) for graph in graphs for layer in graph.layers]

    def _answering_stage(self, pixels: Pixels) -> StageGraph:
        """The first stage has a say in every answer, unless the second overrules it."""
        if not self._rule or self._rule.averages:
            return self._stages[0]
        guess = self._first_stage.run(None, {INPUT_NAME: pixels[None]})[0]
        return self._stages[int(margins(guess, self._rule.multi_label)[0] < self._rule.threshold)]

    @cached_property
    def _first_stage(self) -> InferenceSession:
        return open_part(self._stages[0].model, OUTPUT_NAME)

    def _value_of(self, stage: StageGraph, tensor: str, pixels: Pixels) -> Floats:
        graph = stage.model.graph
        if all(tensor not in node.output for node in graph.node) and all(tensor != w.name for w in graph.initializer):
            raise UnavailableViewError(
                f"the tensor {tensor!r} is inside a branch of the graph, where it cannot be read"
            )
        if self._last_part is None or self._last_part[0] != (stage, tensor):
            self._last_part = (stage, tensor), open_part(stage.model, tensor)
        value = self._last_part[1].run(None, {INPUT_NAME: pixels[None]})[0]
        if value.dtype == object:
            raise UnavailableViewError(f"the tensor {tensor!r} holds the classes' names, and no numbers")
        return np.nan_to_num(np.asarray(value, np.float32), posinf=0, neginf=0)  # attention masks hold infinities


def _step(stage: StageGraph, layer: Layer) -> Step:
    if step := stage.steps.get(layer["name"]):
        return step
    later = stage.layers[stage.layers.index(layer) :]
    kept = next((each["name"] for each in later if each["name"] in stage.steps), None)
    advice = f"the next that can be shown is {kept!r}" if kept else f"use the source, {stage.name!r}"
    raise UnavailableViewError(f"layer {layer['name']!r} has no output of its own in the rewritten graph; {advice}")


def _as_maps(output: Floats, layer: Layer) -> Floats:
    if (axes := layer.get("spatial_axes")) and (shape := layer["output_shape"]):
        # A rewrite may have dropped channels.
        image = output[0] if output.ndim == len(shape) + 1 and len(output) == 1 else output.reshape(shape)
        grids = np.moveaxis(image, axes, (-2, -1))
        if grids.shape[-2:] != (1, 1):
            return grids.reshape(-1, *grids.shape[-2:])
    rows = np.atleast_1d(output.squeeze())
    return rows.reshape(1, -1, rows.shape[-1])


def unit_range(values: NDArray[np.floating]) -> NDArray[np.floating]:
    """Scaled so that the least is 0 and the greatest is 1; all 0 if they are equal."""
    low, high = float(values.min()), float(values.max())
    return (values.astype(np.float64) - low) / ((high - low) or 1)
