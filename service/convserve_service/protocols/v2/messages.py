"""The Open Inference Protocol (KServe v2, Triton): what its messages mean, whether they come by REST or by gRPC."""

import math
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np
from starlette.types import Receive

from convserve.errors import ConvserveError
from convserve.imaging.decode import check_size
from convserve.model.card import INPUT_NAME, OUTPUT_NAME
from convserve_service.api.admission import classify
from convserve_service.api.uploads import too_many
from convserve_service.errors import RequestError
from convserve_service.models.served_model import ServedModel
from convserve_service.scheduling.lane import Input
from convserve_service.service import Service
from convserve_service.settings import Settings

PLATFORM = "onnxruntime_onnx"
Message = dict[str, Any]


class InputTensor(NamedTuple):
    name: str
    datatype: str
    shape: Sequence[int]
    data: bytes | Sequence[Any]  # in the protocol's binary layout, or as values


class OutputTensor(NamedTuple):
    datatype: str
    shape: list[int]
    values: np.ndarray | list[str]  # flat

    def binary(self) -> bytes:
        if isinstance(self.values, np.ndarray):
            return self.values.astype("<f4", copy=False).tobytes()
        return b"".join(len(text).to_bytes(4, "little") + text for text in map(str.encode, self.values))


async def infer(
    service: Service, model: ServedModel, tensor: InputTensor, classes: int, receive: Receive | None = None
) -> OutputTensor:
    """All probabilities, or with `classes` above 0 that many of the best. A tensor has no place for an image's
    error, so one bad image fails its request.
    """
    outcomes = await classify(service, model, _images(tensor, model, service.settings), classes or 1, receive)
    answers = []
    for position, outcome in enumerate(outcomes):
        if isinstance(outcome, ConvserveError):
            raise RequestError(outcome.code, f"image {position}: {outcome}")
        answers.append(outcome)
    if not classes:
        rows = np.array([answer.probabilities for answer in answers])
        return OutputTensor("FP32", list(rows.shape), rows.ravel())
    rankings = [answer.ranking[:classes] for answer in answers]
    texts = [f"{found.probability:f}:{found.index}:{found.label}" for ranking in rankings for found in ranking]
    return OutputTensor("BYTES", [len(rankings), len(rankings[0])], texts)


def check_request(inputs: int, outputs: Sequence[object], classes: object) -> int:
    """Takes the number of inputs, the outputs' names and the `classification` parameter, and gives the last."""
    if inputs != 1:
        raise bad(f"the request has {inputs} inputs; the model takes one, {INPUT_NAME!r}")
    if len(outputs) > 1 or (outputs and outputs[0] != OUTPUT_NAME):
        raise bad(f"the request asks for outputs {list(outputs)!r:.100}; the model has one, {OUTPUT_NAME!r}")
    if type(classes) is not int or classes < 0:
        raise bad(f"classification is {classes!r:.20}; it must be a whole number, 0 or more")
    return classes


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
        return files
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
