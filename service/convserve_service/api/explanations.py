"""The answers of the routes that look inside a model. These block, so the explainer runs them."""

import base64
import io
from typing import Literal

import numpy as np
from PIL import Image
from pydantic import BaseModel, Field

from convserve.imaging.decode import Pixels
from convserve.report import Layer
from convserve.runtime.classifier import Prediction
from convserve_service.api.schemas import Answer
from convserve_service.models.served_model import ServedModel

MAX_FILTERS = 256

Layout = Literal["grid", "tokens", "attention", "table"]


class Explanation(Answer):
    explained: Prediction = Field(description="The class that the heat map is for.")
    method: Literal["class_activation", "occlusion"]
    stage: str | None = Field(description="The network of a cascade that `heat_map` is of; null for the whole model.")
    heat_map: list[list[float]] = Field(description="Rows of cells over `pixels`, from 0 (least) to 1 (most).")
    pixels: str = Field(description="What the model was given, as a PNG data URL.")


class Tile(BaseModel):
    index: int
    low: float = Field(description="The value that is black in `image`.")
    high: float = Field(description="The value that is white.")
    image: str = Field(description="A PNG data URL.")


class Filters(BaseModel):
    layer: str
    count: int = Field(description=f"How many the layer has; the first {MAX_FILTERS} are shown.")
    filters: list[Tile]


class FeatureMaps(BaseModel):
    layer: Layer
    layout: Layout = Field(
        description="`grid`, `tokens`: a map for each channel. `attention`: a map of the keys for each query and head. "
        "`table`: one map of the values, which do not lie over the image."
    )
    count: int = Field(description="How many maps the layer has.")
    maps: list[Tile]


def explanation(
    model: ServedModel, pixels: Pixels, index: int | None, top_k: int, min_confidence: float | None
) -> Explanation:
    """For class `index`, or else the top class."""
    classifier = model.classifier
    (ranking,) = classifier.answer(classifier.infer(pixels[None]), len(classifier.card.labels), min_confidence)
    explained = next(prediction for prediction in ranking if index in (None, prediction.index))
    with model.inspecting() as inspector:
        method, heat = inspector.heat_map(pixels, explained.index)
        stage = inspector.heat_map_stage(pixels) if method == "class_activation" else None
    return Explanation(
        model=model.name,
        version=model.version,
        predictions=ranking[:top_k],
        decision=ranking.decision,
        labels=ranking.labels,
        explained=explained,
        method=method,
        stage=stage,
        heat_map=heat.round(4).tolist(),
        pixels=_data_url(pixels),
    )


def filters(model: ServedModel, stage: str | None) -> Filters:
    with model.inspecting() as inspector:
        name, weights = inspector.filters(stage)
    shown = weights if weights.shape[-1] == 3 else weights.mean(axis=-1)
    return Filters(layer=name, count=len(shown), filters=_tiles(shown, 0, MAX_FILTERS))


def feature_maps(
    model: ServedModel, pixels: Pixels, name: str, stage: str | None, first: int, count: int, patches: bool
) -> FeatureMaps:
    with model.inspecting() as inspector:
        layer, maps = inspector.feature_maps(pixels, name, stage)
        shape = layer["output_shape"] or []
        layout: Layout = "grid" if any(shape[axis] > 1 for axis in layer.get("spatial_axes", ())) else "table"
        if patches and layout == "table":
            layout, maps = inspector.token_maps(layer, maps) or (layout, maps)
    return FeatureMaps(layer=layer, layout=layout, count=len(maps), maps=_tiles(maps, first, count))


def _tiles(stack: np.ndarray, first: int, count: int) -> list[Tile]:
    from convserve.explain.inspector import unit_range  # it brings in onnx, which a server loads only when asked

    return [
        Tile(
            index=index,
            low=values.min(),
            high=values.max(),
            image=_data_url((255 * unit_range(values)).round().astype(np.uint8)),
        )
        for index, values in enumerate(stack[first : first + count], first)
    ]


def _data_url(pixels: Pixels) -> str:
    file = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels).save(file, "PNG", compress_level=1)
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
