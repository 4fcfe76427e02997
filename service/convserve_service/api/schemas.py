"""The shapes of the answers."""

from typing import Any, Literal

from pydantic import BaseModel, Field
from pydantic.json_schema import SkipJsonSchema

from convserve.decisions.rule import Decision
from convserve.model.card import ModelCard, Stage
from convserve.runtime.classifier import Prediction
from convserve.runtime.devices import Device, Engine
from convserve_service.errors import STATUSES

MIN_CONFIDENCE = "The least confidence to `accept`, in place of the model's own cut. It moves nothing else."


class Error(BaseModel):
    error: str = Field(description="What is wrong, and what to do about it.")
    code: str = Field(description="The kind of error, for programs.")


class Ranking(BaseModel):
    predictions: list[Prediction] = Field(description="Best first.")
    decision: Decision | SkipJsonSchema[None] = Field(
        default=None,
        exclude_if=lambda value: value is None,
        description="`accept`: sure enough to act on. `review`: less sure. `unknown`: unlike the training images. "
        "Absent if the model has no thresholds and the request no `min_confidence`.",
    )
    labels: list[str] | SkipJsonSchema[None] = Field(
        default=None,
        exclude_if=lambda value: value is None,
        description="All that pass their thresholds, likeliest first. Only from a multi-label model.",
    )


class Embedding(BaseModel):
    embedding: list[float] = Field(description="Of length 1, so the dot product of two is their cosine similarity.")


class FromModel(BaseModel):
    model: str
    version: str


class Answer(Ranking, FromModel):
    pass


class BatchAnswer(FromModel):
    results: list[Ranking | Error] = Field(description="One for each image, in the order sent.")


class EmbeddingAnswer(Embedding, FromModel):
    pass


class EmbeddingBatchAnswer(FromModel):
    results: list[Embedding | Error] = Field(description="One for each image, in the order sent.")


class StageDescription(Stage):
    graph: SkipJsonSchema[Any] = Field(default=None, exclude=True)  # only the report reads it, and it is large


class ModelDescription(ModelCard):
    name: str
    version: str
    versions: list[str] = Field(description="All that are served, lowest first.")
    live: str | None = Field(description="The version that answers unless another is asked for. The others are staged.")
    sha256: str = Field(description="Of the file as it was loaded. It tells two files with the same card apart.")
    device: Device
    engine: Engine
    precision: str = Field(description="Of the model's arithmetic on this engine, such as fp32, bf16 or int8.")
    embedding_size: int | None = Field(description="How many numbers /embed gives; null if the model has no embedding.")
    stages: list[StageDescription] | None = None  # type: ignore[assignment]
    # Whoever had these fingerprints could test whether an image was trained on.
    trained_on: SkipJsonSchema[Any] = Field(default=None, exclude=True)


class FailedFile(BaseModel):
    name: str
    version: str = Field(description="Or `live`, where that file names a version that is not there.")


class ModelList(BaseModel):
    default: str = Field(description="The model behind /predict and /report.")
    models: list[ModelDescription] = Field(description="The live version of each.")
    failed: list[FailedFile] = Field(description="Files in the model folders that are not served. The log says why.")


class Status(BaseModel):
    status: Literal["ok"] = "ok"


def errors(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """The `responses` of a route that can fail with these statuses."""
    return {
        status: {"model": Error, "description": ", ".join(code for code in STATUSES if STATUSES[code] == status)}
        for status in statuses
    }


def upload_body(many: bool) -> dict[str, Any]:
    """The `requestBody` of a route that takes images."""
    file, text = {"type": "string", "format": "binary"}, {"type": "string", "contentEncoding": "base64"}
    key = "images" if many else "image"

    def holding(image: dict[str, str]) -> dict[str, Any]:
        value = {"type": "array", "items": image, "minItems": 1} if many else image
        return {"schema": {"type": "object", "properties": {key: value}, "required": [key]}}

    content = {
        "multipart/form-data": holding(file),
        "application/json": holding(text),
        "application/x-www-form-urlencoded": holding(text),
        "application/octet-stream": {"schema": file},
        "text/plain": {"schema": text},
    }
    return {"required": True, "content": content}
