"""The shapes of the answers, and the OpenAPI description of the prediction routes."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from convserve.card import ModelCard
from convserve.classifier import Prediction
from convserve_service.errors import STATUSES
from convserve_service.predictions import DEFAULT_TOP_K


class Error(BaseModel):
    error: str = Field(description="What is wrong, and what to do about it.")
    code: str = Field(description="The kind of error, for programs.")


class Ranking(BaseModel):
    predictions: list[Prediction] = Field(description="Best first.")


class FromModel(BaseModel):
    model: str
    version: str


class Answer(Ranking, FromModel):
    pass


class BatchAnswer(FromModel):
    results: list[Ranking | Error] = Field(description="One for each image, in the order sent.")


class ModelDescription(ModelCard):
    name: str
    version: str
    device: Literal["cpu", "cuda"]


class ModelList(BaseModel):
    default: str = Field(description="The model behind /predict and /report.")
    models: list[ModelDescription]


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
    file = {"type": "string", "format": "binary"}
    key = "images" if many else "image"

    def holding(image: dict[str, str]) -> dict[str, Any]:
        value = {"type": "array", "items": image, "minItems": 1} if many else image
        return {"schema": {"type": "object", "properties": {key: value}, "required": [key]}}

    content = {
        "multipart/form-data": holding(file),
        "application/json": holding({"type": "string", "contentEncoding": "base64"}),
        "application/octet-stream": {"schema": file},
    }
    return {"required": True, "content": content}


def prediction_route(named: bool, many: bool) -> dict[str, Any]:
    """The arguments of `add_api_route` that describe one of the routes in `predictions.py`."""
    top_k = {"type": "integer", "minimum": 1, "default": DEFAULT_TOP_K}
    parameters: list[dict[str, Any]] = [{"name": "top_k", "in": "query", "schema": top_k}]
    if named:
        parameters.insert(0, {"name": "name", "in": "path", "required": True, "schema": {"type": "string"}})
    return {
        "operation_id": f"predict{'_batch' if many else ''}{'' if named else '_default'}",
        "summary": f"Classify {'many images' if many else 'one image'}{'' if named else ' with the default model'}",
        "description": "JPEG, PNG, WebP, AVIF, HEIC, GIF, BMP or TIFF, as a raw body under any content type, as "
        "multipart under any field name, or as base64 in JSON." + (" A bad image fails alone." if many else ""),
        "tags": ["predict"],
        "response_model": BatchAnswer if many else Answer,
        "responses": errors(400, *[404] * named, 408, 413, *[415] * (not many), 500, 503),
        "openapi_extra": {"parameters": parameters, "requestBody": upload_body(many)},
    }
