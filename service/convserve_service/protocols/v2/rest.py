"""v2 inference over REST: JSON, with or without binary tensors after it."""

import asyncio
import zlib
from typing import Any

import orjson
from starlette.types import Receive, Scope, Send

from convserve_service.api.answers import admit
from convserve_service.api.images import from_base64, parse_json
from convserve_service.api.options import parse_query
from convserve_service.api.responses import JSON, send_body
from convserve_service.api.uploads import check_length, read_body
from convserve_service.errors import RequestError
from convserve_service.models.served_model import ServedModel
from convserve_service.protocols.v2 import messages
from convserve_service.protocols.v2.outputs import OutputTensor, RequestedOutput
from convserve_service.scheduling.memory_budget import Lease
from convserve_service.service import Service
from convserve_service.settings import Settings

JSON_LENGTH = b"inference-header-content-length"
# Parsing more would hold up every other request. It is 13 images of 224x224.
MAX_JSON_VALUES = 2_000_000
WORTH_COMPRESSING = 1024
_WINDOW_BITS = {b"gzip": 31, b"deflate": 15}
_INFLATE_STEP = 1 << 22


async def infer(
    service: Service, scope: Scope, receive: Receive, send: Send, name: str, version: str | None = None
) -> None:
    cut = parse_query(scope["query_string"], messages.OPTIONS).min_confidence
    model = service.store.get(name, version)
    headers, lease = admit(service, model, scope)
    with lease:
        body = await read_body(receive, service.settings, lease)
        if (encoding := headers.get(b"content-encoding", b"identity").lower()) != b"identity":
            body = await _inflate(body, encoding, service.settings, lease)
        request = _parse(body, headers.get(JSON_LENGTH), service.settings)
        del body  # the lease covers one copy
        if cut is not None and request.min_confidence is None:
            request = request._replace(min_confidence=cut)
        body, about = _write(model, request.id, await messages.infer(service, model, request, lease, receive))
        del request
        if len(body) >= WORTH_COMPRESSING and (accepted := _accepted(headers.get(b"accept-encoding", b""))):
            body = await asyncio.to_thread(zlib.compress, body, 1, _WINDOW_BITS[accepted])
            about.append((b"content-encoding", accepted))
        await send_body(send, body, about)


def _write(
    model: ServedModel, identifier: str | None, tensors: list[OutputTensor]
) -> tuple[bytes, list[tuple[bytes, bytes]]]:
    """The answer's body and headers."""
    outputs = [
        {"name": name, "datatype": datatype, "shape": shape}
        | ({"parameters": {"binary_data_size": len(data)}} if binary else {"data": orjson.Fragment(data)})
        for name, datatype, shape, binary, data in tensors
    ]
    answer = {"model_name": model.name, "model_version": model.version, "outputs": outputs}
    text = orjson.dumps(answer if identifier is None else answer | {"id": identifier})
    if not (after := [tensor.data for tensor in tensors if tensor.binary]):
        return text, [*JSON]
    about = [(b"content-type", b"application/octet-stream"), (JSON_LENGTH, b"%d" % len(text))]
    return b"".join([text, *after]), about


def _parse(body: bytes, json_length: bytes | None, settings: Settings) -> messages.InferRequest:
    if json_length is not None and not (json_length.isdigit() and int(json_length[:20]) <= len(body)):
        raise messages.bad(f"Inference-Header-Content-Length must be a number, at most the body's {len(body)} bytes")
    split = len(body) if json_length is None else int(json_length[:20])
    if json_length is not None and not split:  # the whole body is one encoded image
        return messages.InferRequest(messages.InputTensor("image", "BYTES", [1], [body]))
    if split > MAX_JSON_VALUES and body.count(b",", 0, split) + body.count(b"[", 0, split) > MAX_JSON_VALUES:
        raise RequestError(
            "body_too_large", f"the JSON has over {MAX_JSON_VALUES:,} values; send the tensor as binary data"
        )
    try:
        message = parse_json(body[:split])
        given, parameters = messages.only_input(message["inputs"]), message.get("parameters") or {}
        binary = bool(parameters.get("binary_data_output"))
        outputs = [_requested(output, binary) for output in messages.few(message.get("outputs") or (), "outputs")]
        if not isinstance(identifier := message.get("id"), str | None):
            raise messages.bad("the request's id must be a string")
        tensor = _tensor(given, body[split:], settings)
        return messages.InferRequest(tensor, outputs, binary, messages.min_confidence_in(parameters), identifier)
    except orjson.JSONDecodeError as error:
        raise messages.bad(f"the body is not valid JSON: {error}") from None
    except (LookupError, TypeError, AttributeError):
        raise messages.bad(
            'the body must be {"inputs": [{"name", "datatype", "shape", "data" or "parameters"}]}'
        ) from None


def _requested(output: Any, binary: bool) -> RequestedOutput:
    parameters = output.get("parameters") or {}
    return RequestedOutput(
        output["name"], bool(parameters.get("binary_data", binary)), parameters.get("classification", 0)
    )


def _tensor(described: Any, binary: bytes, settings: Settings) -> messages.InputTensor:
    name, datatype, shape = str(described["name"]), str(described["datatype"]), described["shape"]
    if not isinstance(shape, list) or not all(type(size) is int for size in shape):
        raise messages.bad("a shape must be a list of whole numbers")
    if (size := (described.get("parameters") or {}).get("binary_data_size")) is not None:
        if size != len(binary):
            raise messages.bad(f"binary_data_size is {size!r:.20}, but {len(binary)} bytes follow the JSON")
        return messages.InputTensor(name, datatype, shape, binary)
    if not isinstance(values := described["data"], list):
        raise messages.bad("a tensor's data must be a list")
    if datatype == "BYTES" and len(values) <= settings.max_images:  # JSON has no bytes, so files come as base64
        texts = [value[0] if isinstance(value, list) and len(value) == 1 else value for value in values]
        values = messages.all_files([from_base64(text) for text in texts])
    return messages.InputTensor(name, datatype, shape, values)


async def _inflate(body: bytes, encoding: bytes, settings: Settings, lease: Lease) -> bytes:
    """In steps, so that the limit and the budget stop a body that inflates without end."""
    if encoding not in _WINDOW_BITS:
        raise messages.bad(f"the Content-Encoding is {encoding.decode('latin-1')!r:.20}; use gzip or deflate")
    inflater, parts, length, rest = zlib.decompressobj(_WINDOW_BITS[encoding]), [], 0, body
    try:
        while not inflater.eof and (part := await asyncio.to_thread(inflater.decompress, rest, _INFLATE_STEP)):
            parts.append(part)
            length, rest = length + len(part), inflater.unconsumed_tail
            check_length(length, settings)
            lease.grow_to(length)
    except zlib.error as error:
        raise messages.bad(f"the body is not valid {encoding.decode()}: {error}") from None
    if not inflater.eof:
        raise messages.bad(f"the {encoding.decode()} body is truncated")
    return b"".join(parts)


def _accepted(header: bytes) -> bytes | None:
    """Entries with a weight are passed over: one may be a refusal, and no compression is always right."""
    offered = header.lower().replace(b" ", b"").split(b",")
    return next((encoding for encoding in _WINDOW_BITS if encoding in offered), None)
