"""The views into one model. Opening them reads the model file again, so nothing here touches plain predictions."""

from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from convserve.errors import UnavailableViewError, UnknownLayerError
from convserve.explain.heat_maps import ClassActivation, HeatMap, occlusion, open_part
from convserve.imaging.decode import Pixels
from convserve.model.card import INPUT_NAME
from convserve.model.file import read_model
from convserve.report import Layer
from convserve.report.graph import image_input
from convserve.report.layers import traced_report
from convserve.report.trace import Trace
from convserve.runtime.classifier import Classifier
from convserve.runtime.session import InferenceSession

Floats = NDArray[np.float32]


class Inspector:
    """For one thread at a time. Pixels are uint8 [H, W, C], as `to_pixels` gives them."""

    def __init__(self, classifier: Classifier) -> None:
        self._classifier = classifier
        self._model = read_model(classifier.path)
        self._card = classifier.card
        self._last_part: tuple[str, InferenceSession] | None = None

    def heat_map(self, pixels: Pixels, index: int) -> tuple[Literal["class_activation", "occlusion"], HeatMap]:
        """The method that was used, and the heat for class `index`, scaled to run from 0 to 1."""
        activation = self._class_activation
        heat = activation(pixels, index) if activation else occlusion(self._classifier, pixels, index)
        return "class_activation" if activation else "occlusion", unit_range(heat)

    def filters(self) -> tuple[str, Floats]:
        """The name of the first 2-D convolution, and its filters as [filters, height, width, channels]."""
        self._card.need_source_graph("showing filters")
        for step in self._trace.steps:
            if step.op == "Conv" and len(step.inputs[1].shape or ()) == 4:
                blank = np.zeros(self._card.resize.shape, np.uint8)
                return step.name, self._value_of(step.node.input[1], blank).transpose(0, 2, 3, 1)
        raise UnavailableViewError("this model has no convolution, so it has no filters")

    def feature_maps(self, pixels: Pixels, name: str) -> tuple[Layer, Floats]:
        """A layer's entry in the report, and its output as [maps, rows, columns].

        An output that is no grid over the image, such as a vector or a list of tokens, is one map.
        """
        self._card.need_source_graph("showing feature maps")
        for step, layer in zip(self._trace.steps, self._layers, strict=True):
            if step.name == name:
                return layer, _as_maps(self._value_of(step.node.output[0], pixels), layer)
        raise UnknownLayerError(f"the model has no layer called {name[:100]!r}; its report lists them")

    @cached_property
    def _trace(self) -> Trace:
        return Trace(self._model, image_input(self._model, None))

    @cached_property
    def _layers(self) -> list[Layer]:
        return traced_report(self._trace, self._card)["layers"]

    @cached_property
    def _class_activation(self) -> ClassActivation | None:
        # A cascade has two heads, and either may answer.
        return None if self._card.is_cascade else ClassActivation.of(self._model, self._trace)

    def _value_of(self, tensor: str, pixels: Pixels) -> Floats:
        graph = self._model.graph
        if all(tensor not in node.output for node in graph.node) and all(tensor != w.name for w in graph.initializer):
            raise UnavailableViewError(
                f"the tensor {tensor!r} is inside a branch of the graph, where it cannot be read"
            )
        if self._last_part is None or self._last_part[0] != tensor:
            self._last_part = tensor, open_part(self._model, tensor)
        value = self._last_part[1].run(None, {INPUT_NAME: pixels[None]})[0]
        return np.nan_to_num(np.asarray(value, np.float32), posinf=0, neginf=0)  # attention masks hold infinities


def _as_maps(output: Floats, layer: Layer) -> Floats:
    if (axes := layer.get("spatial_axes")) and (shape := layer["output_shape"]):
        grids = np.moveaxis(output.reshape(shape), axes, (-2, -1))
        if grids.shape[-2:] != (1, 1):
            return grids.reshape(-1, *grids.shape[-2:])
    rows = np.atleast_1d(output.squeeze())
    return rows.reshape(1, -1, rows.shape[-1])


def unit_range(values: NDArray[np.floating]) -> NDArray[np.floating]:
    """Scaled so that the least is 0 and the greatest is 1; all 0 if they are equal."""
    low, high = float(values.min()), float(values.max())
    return (values.astype(np.float64) - low) / ((high - low) or 1)
