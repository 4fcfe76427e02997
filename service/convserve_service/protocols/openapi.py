"""How the OpenAPI document describes the routes of `router.py`, which FastAPI cannot read off their handlers."""

import re
from typing import Any

from pydantic import BaseModel, Field

from convserve_service.api.schemas import DEFAULT_TOP_K, Answer, BatchAnswer, errors, upload_body

_UPLOADS = (
    "JPEG, PNG, WebP, AVIF, HEIC, GIF, BMP or TIFF, as a raw body under any content type, as multipart under any "
    "field name, or as base64 in JSON."
)
_FAILURES = (400, 404, 408, 413, 415, 500, 503)
_BINARY = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}


class TorchServeError(BaseModel):
    code: int
    type: str
    message: str


class V2Output(BaseModel):
    name: str
    datatype: str
    shape: list[int]
    data: list[float] | list[str] = Field(description="Probabilities; or with `classification`, `value:index:label`.")


class V2Answer(BaseModel):
    model_name: str
    model_version: str
    id: str | None = None
    outputs: list[V2Output]


def plain(many: bool) -> dict[str, Any]:
    top_k = {"type": "integer", "minimum": 1, "default": DEFAULT_TOP_K}
    parameters = [
        {"name": "top_k", "in": "query", "schema": top_k},
        {"name": "version", "in": "query", "schema": {"type": "string"}, "description": "Default: the highest."},
    ]
    return {
        "name": "predict_batch" if many else "predict",
        "summary": f"Classify {'many images' if many else 'one image'}",
        "description": _UPLOADS + (" A bad image fails alone." if many else ""),
        "tags": ["predict"],
        "response_model": BatchAnswer if many else Answer,
        "responses": errors(*(status for status in _FAILURES if status != 415 or not many)),
        "openapi_extra": {"parameters": parameters, "requestBody": upload_body(many)},
    }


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
    "description": "The input `image` is UINT8 pixels, or BYTES of encoded files: binary, or base64 in JSON.",
    "tags": ["kserve"],
    "response_model": V2Answer,
    "responses": {200: {"content": _BINARY}, **errors(*_FAILURES)},
    "openapi_extra": {"requestBody": {"required": True, "content": _V2_BODY | _BINARY}},
}
TORCHSERVE = {
    "name": "predictions",
    "summary": "Classify as TorchServe does",
    "description": f"{_UPLOADS} The answer maps the five likeliest labels to their probabilities.",
    "tags": ["torchserve"],
    "response_model": dict[str, float],
    "responses": {status: about | {"model": TorchServeError} for status, about in errors(*_FAILURES).items()},
    "openapi_extra": {"requestBody": upload_body(many=False)},
}


def with_path_parameters(template: str, description: dict[str, Any]) -> dict[str, Any]:
    names = re.findall(r"{(\w+)}", template)
    parameters = [{"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in names]
    extra = description["openapi_extra"]
    return description | {"openapi_extra": extra | {"parameters": parameters + extra.get("parameters", [])}}
