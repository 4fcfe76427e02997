"""How the OpenAPI document describes the routes of `router.py`, which FastAPI cannot read off their handlers."""

import re
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel, Field

from convserve.decisions.rule import DECISIONS
from convserve_service.api.options import DEFAULT_TOP_K
from convserve_service.api.schemas import (
    MIN_CONFIDENCE,
    Answer,
    BatchAnswer,
    EmbeddingAnswer,
    EmbeddingBatchAnswer,
    errors,
    upload_body,
)
from convserve_service.protocols import native
from convserve_service.protocols.v2 import messages

_UPLOADS = (
    "JPEG, PNG, WebP, AVIF, HEIC, GIF, BMP or TIFF, as the body under any content type, in a form under any field "
    "name, or in JSON. It may be raw bytes, base64 or a data URL."
)
_FAILURES = (400, 404, 408, 413, 415, 500, 503)
_OPTIONS: dict[str, dict[str, Any]] = {
    "top_k": {"schema": {"type": "integer", "minimum": 1, "default": DEFAULT_TOP_K}},
    "min_confidence": {"schema": {"type": "number", "minimum": 0, "maximum": 1}, "description": MIN_CONFIDENCE},
    "version": {"schema": {"type": "string"}, "description": "Default: the live one."},
    "model_name": {"schema": {"type": "string"}, "description": "Default: the default model."},
}
_BINARY = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}


class TorchServeError(BaseModel):
    code: int
    type: str
    message: str


class V2Output(BaseModel):
    name: Literal["probabilities", "decision", "labels", "embedding"]
    datatype: str
    shape: list[int]
    data: list[float] | list[str] = Field(
        description="Flat. With `classification`, `value:index:label`; for `labels`, a JSON list for each image."
    )


class V2Answer(BaseModel):
    model_name: str
    model_version: str
    id: str | None = None
    outputs: list[V2Output]


def plain(many: bool) -> dict[str, Any]:
    return {
        "name": "predict_batch" if many else "predict",
        "summary": f"Classify {'many images' if many else 'one image'}",
        "description": _UPLOADS + (" A bad image fails alone." if many else ""),
        "tags": ["predict"],
        "response_model": BatchAnswer if many else Answer,
        "responses": errors(*(status for status in _FAILURES if status != 415 or not many)),
        "openapi_extra": {"parameters": _query(native.PREDICT_OPTIONS), "requestBody": upload_body(many)},
    }


def embed(many: bool) -> dict[str, Any]:
    described = plain(many)
    return described | {
        "name": "embed_batch" if many else "embed",
        "summary": f"Give the embedding of {'each of many images' if many else 'one image'}",
        "tags": ["embed"],
        "response_model": EmbeddingBatchAnswer if many else EmbeddingAnswer,
        "responses": described["responses"] | errors(409),
        "openapi_extra": {"parameters": _query(native.EMBED_OPTIONS), "requestBody": upload_body(many)},
    }


def torchserve(name: str, options: Sequence[str]) -> dict[str, Any]:
    headers = {
        "X-Decision": {"schema": {"enum": DECISIONS}, "description": "If there is a cut to decide by."},
        "X-Labels": {"schema": {"type": "string"}, "description": "Multi-label: percent-encoded, between commas."},
    }
    failures = {status: about | {"model": TorchServeError} for status, about in errors(*_FAILURES).items()}
    return {
        "name": name,
        "summary": "Classify as TorchServe does",
        "description": f"{_UPLOADS} The answer maps the likeliest labels to their probabilities.",
        "tags": ["torchserve"],
        "response_model": dict[str, float],
        "responses": {200: {"headers": headers}, **failures},
        "openapi_extra": {"parameters": _query(options), "requestBody": upload_body(many=False)},
    }


def _query(names: Sequence[str]) -> list[dict[str, Any]]:
    return [{"name": name, "in": "query", **_OPTIONS[name]} for name in names]


def _holding(**properties: object) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}


_TENSOR = _holding(
    name={"const": "image"},
    datatype={"enum": ["BYTES", "UINT8"]},
    shape={"type": "array", "items": {"type": "integer", "minimum": 1}},
    data={"type": "array", "items": {}},
)
_V2_BODY = {"application/json": {"schema": _holding(inputs={"type": "array", "items": _TENSOR, "maxItems": 1})}}
V2 = {
    "name": "infer",
    "summary": "Classify by the Open Inference Protocol",
    "description": "The input `image` is UINT8 pixels, or BYTES of encoded files: binary, or base64 in JSON. A request "
    "that names no outputs gets `probabilities`, and `decision` and `labels` if the model has them.",
    "tags": ["kserve"],
    "response_model": V2Answer,
    "responses": {200: {"content": _BINARY}, **errors(409, *_FAILURES)},
    "openapi_extra": {
        "parameters": _query(messages.OPTIONS),
        "requestBody": {"required": True, "content": _V2_BODY | _BINARY},
    },
}


def with_path_parameters(template: str, description: dict[str, Any]) -> dict[str, Any]:
    names = re.findall(r"{(\w+)}", template)
    parameters = [{"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in names]
    extra = description["openapi_extra"]
    parameters += [each for each in extra["parameters"] if each["name"] not in names]
    return description | {"openapi_extra": extra | {"parameters": parameters}}
