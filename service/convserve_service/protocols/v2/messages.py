"""The Open Inference Protocol (KServe v2, Triton): what its messages mean, whether they come by REST or by gRPC."""

import math
from collections.abc import Mapping, Sequence, Sized
from importlib.metadata import version
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from starlette.types import Receive

from convserve.errors import ConvserveError
from convserve.imaging.decode import check_size
from convserve.model.card import INPUT_NAME, OUTPUT_NAME
from convserve.runtime.answer import Answer
from convserve.runtime.outputs import Want
from convserve_service.api.answers import answer_images
from convserve_service.api.images import SPARE_FIELDS, Entry, as_file, too_many
from convserve_service.api.options import parse_min_confidence, refuse_slips
from convserve_service.api.records import record_answers
from convserve_service.errors import RequestError
from convserve_service.models.served_model import ServedModel
from convserve_service.protocols.v2.outputs import (
    OutputTensor,
    RequestedOutput,
    choose_outputs,
    want_of,
    write_output,
    written_bytes,
)
from convserve_service.scheduling.lane import Input
from convserve_service.scheduling.memory_budget import Lease
from convserve_service.service import Service
from convserve_service.settings import Settings

PLATFORM = "onnxruntime_onnx"
OPTIONS = ("min_confidence",)
Message = dict[str, Any]
T = TypeVar("T")
S = TypeVar("S", bound=Sized)


class InputTensor(NamedTuple):
    name: str
    datatype: str
    shape: Sequence[int]
    data: bytes | Sequence[Any]  # in the protocol's binary layout, or as values


class InferRequest(NamedTuple):
    tensor: InputTensor
    outputs: Sequence[RequestedOutput] = ()
    binary: bool = True  # for the outputs, if none is named
    min_confidence: float | None = None
    id: str | None = None


async def infer(
    service: Service, model: ServedModel, request: InferRequest, lease: Lease, receive: Receive | None = None
) -> list[OutputTensor]:
    """A tensor has no place for an image's error, so one bad image fails its request."""
    outputs = choose_outputs(model, request.outputs, request.binary, request.min_confidence is not None)
    images = _images(request.tensor, model, service.settings)
    top_k, size = max(1, *(output.classes for output in outputs)), len(images) * written_bytes(model, outputs)
    answers: list[Answer] = []
    want = want_of(outputs)
    for outcome in await answer_images(service, model, images, lease, top_k, want, receive, size):
        if isinstance(outcome, ConvserveError):
            raise RequestError(outcome.code, f"image {len(answers)}: {outcome}")
        answers.append(outcome)
    if service.keeps_records and want is not Want.EMBEDDING:
        record_answers(service, model, images, answers, request.min_confidence)
    return [await write_output(model, answers, output, request.min_confidence) for output in outputs]


def only_input(inputs: Sequence[T]) -> T:
    if len(inputs) != 1:
        raise bad(f"the request has {len(inputs)} inputs; the model takes one, {INPUT_NAME!r}")
    return inputs[0]


def all_files(entries: list[Entry]) -> list[bytes]:
    for position, entry in enumerate(entries):
        if isinstance(entry, RequestError):
            raise RequestError(entry.code, f"image {position}: {entry}")
    return cast("list[bytes]", entries)


def few(items: S, what: str) -> S:
    """A message may hold millions, and going through them would hold up every other request."""
    if len(items) > SPARE_FIELDS:
        raise bad(f"the request has {len(items)} {what}; the limit is {SPARE_FIELDS}")
    return items


def min_confidence_in(parameters: Mapping[str, object]) -> float | None:
    """From a request's parameters."""
    # Callers tag their requests with parameters such as `model` and `version`, and the message has its own for those.
    refuse_slips(few(parameters, "parameters"), OPTIONS, among=OPTIONS)
    return parse_min_confidence(parameters.get("min_confidence"))


def bad(message: str) -> RequestError:
    return RequestError("bad_request", message)


def server_metadata() -> Message:
    extensions = ["binary_tensor_data", "classification", "model_configuration", "model_repository"]
    return {"name": "convserve", "version": version("convserve"), "extensions": extensions}


def model_metadata(service: Service, model: ServedModel) -> Message:
    card = model.classifier.card
    return {
        "name": model.name,
        "versions": service.store.versions_of(model),
        "platform": PLATFORM,
        "inputs": [{"name": INPUT_NAME, "datatype": "UINT8", "shape": [-1, *card.resize.shape]}],
        "outputs": [{"name": OUTPUT_NAME, "datatype": "FP32", "shape": [-1, len(card.labels)]}],
    }


def model_config(service: Service, model: ServedModel) -> Message:
    card = model.classifier.card
    image = {"name": INPUT_NAME, "data_type": "TYPE_UINT8", "format": "FORMAT_NHWC", "dims": list(card.resize.shape)}
    return {
        "name": model.name,
        "platform": PLATFORM,
        "backend": model.classifier.engine,
        "max_batch_size": service.settings.max_images,
        "input": [image],
        "output": [{"name": OUTPUT_NAME, "data_type": "TYPE_FP32", "dims": [len(card.labels)]}],
        "dynamic_batching": {},
    }


def repository_index(service: Service, only_ready: bool) -> list[Message]:
    served = [(model.name, model.version) for model in service.store.every()]
    index = [{"name": name, "version": number, "state": "READY", "reason": ""} for name, number in served]
    for name, number in () if only_ready else service.store.catalog.failed:
        if (name, number) not in served:
            reason = "it cannot be loaded; the server's log has the cause"
            index.append({"name": name, "version": number, "state": "UNAVAILABLE", "reason": reason})
    return index


def no_model_control() -> RequestError:
    return bad("models are not loaded or unloaded on request; add or remove their files in the server's model folder")


def _images(tensor: InputTensor, model: ServedModel, settings: Settings) -> Sequence[Input]:
    name, datatype, shape, data = tensor
    encoded = datatype == "BYTES" and len(shape) in (1, 2) and math.prod(shape[1:]) == 1
    pixels = datatype == "UINT8" and len(shape) == 4 and shape[3] in (1, 3, 4)
    if name != INPUT_NAME or not (encoded or pixels) or min(shape) < 1:
        height, width, channels = model.classifier.card.resize.shape
        raise bad(
            f"the input is {name!r:.40}, {datatype:.10} {list(shape)!s:.60}; send {INPUT_NAME!r} as BYTES [N] of "
            f"encoded files, or as UINT8 [N, {height}, {width}, {channels}] of pixels from 0 to 255, channels last "
            "and not normalised: the model normalises them itself"
        )
    if shape[0] > settings.max_images:
        raise too_many(f"{shape[0]} images", settings.max_images)
    if encoded:
        files: Sequence[Any] = _split(data, shape[0]) if isinstance(data, bytes) else data
        if len(files) != shape[0]:
            raise bad(f"the shape is {list(shape)}, but the data has {len(files)} elements")
        return all_files([as_file(file) for file in files])
    check_size(shape[2], shape[1], settings.max_megapixels)
    values = np.frombuffer(data, np.uint8) if isinstance(data, bytes) else _as_uint8(data)
    if values.size != math.prod(shape):
        raise bad(f"the shape {list(shape)} needs {math.prod(shape)} values, but the data has {values.size}")
    return list(values.reshape(shape))


def _split(data: bytes, count: int) -> list[bytes]:
    files, at = [], 0
    for _ in range(count):
        start, at = at + 4, at + 4 + int.from_bytes(data[at : at + 4], "little")
        files.append(data[start:at])
    if at != len(data):
        raise bad(f"the BYTES data is not {count} elements, each a 4-byte little-endian length and then its bytes")
    return files


def _as_uint8(data: Sequence[Any]) -> np.ndarray:
    try:
        values = np.array(data)
        if values.dtype.kind in "iuf" and np.array_equal(whole := values.clip(0, 255).astype(np.uint8), values):
            return whole
    except ValueError:  # ragged lists
        pass
    raise bad("UINT8 data must be whole numbers from 0 to 255")
