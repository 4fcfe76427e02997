"""What each call of v2 over gRPC answers. `grpc_server.py` carries them."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from convserve.model.card import OUTPUT_NAME
from convserve_service.api.admission import make_room
from convserve_service.errors import RequestError
from convserve_service.protocols.v2 import messages
from convserve_service.service import Service
from convserve_service.telemetry.metrics import Kind


class Call(NamedTuple):
    answer: Callable[[Service, Any], Awaitable[messages.Message]]
    kind: Kind = "other"


async def _infer(service: Service, request: Any) -> messages.Message:
    model = service.store.get(request.model_name, request.model_version)
    asked = request.outputs[0].parameters.get("classification") if request.outputs else None
    classes = 0 if asked is None else asked.int64_param or asked.uint64_param
    messages.check_request(len(request.inputs), [output.name for output in request.outputs], classes)
    (given,) = request.inputs
    typed = given.contents.bytes_contents or given.contents.uint_contents
    data = next(iter(request.raw_input_contents), typed)
    size = len(data) if isinstance(data, bytes) else given.ByteSize()
    with make_room(service, model, size) as lease:
        lease.grow_to(size)
        output = await messages.infer(
            service, model, messages.InputTensor(given.name, given.datatype, list(given.shape), data), classes
        )
    return {
        "model_name": model.name,
        "model_version": model.version,
        "id": request.id,
        "outputs": [{"name": OUTPUT_NAME, "datatype": output.datatype, "shape": output.shape}],
        "raw_output_contents": [output.binary()],  # tritonclient reads no other form
    }


async def _server_live(service: Service, _: Any) -> messages.Message:
    return {"live": _passes(service.check_live)}


async def _server_ready(service: Service, _: Any) -> messages.Message:
    return {"ready": _passes(service.check_ready)}


async def _model_ready(service: Service, request: Any) -> messages.Message:
    return {"ready": _passes(service.check_ready) and _passes(lambda: service.store.get(request.name, request.version))}


async def _server_metadata(service: Service, _: Any) -> messages.Message:
    return messages.server_metadata()


async def _model_metadata(service: Service, request: Any) -> messages.Message:
    return messages.model_metadata(service, service.store.get(request.name, request.version))


async def _model_config(service: Service, request: Any) -> messages.Message:
    return {"config": messages.model_config(service, service.store.get(request.name, request.version))}


async def _repository_index(service: Service, request: Any) -> messages.Message:
    return {"models": messages.repository_index(service, request.ready)}


async def _model_control(service: Service, _: Any) -> messages.Message:
    raise messages.no_model_control()


def _passes(check: Callable[[], object]) -> bool:
    try:
        check()
    except RequestError:
        return False
    return True


CALLS = {
    "ServerLive": Call(_server_live, "probe"),
    "ServerReady": Call(_server_ready, "probe"),
    "ServerMetadata": Call(_server_metadata),
    "ModelReady": Call(_model_ready),
    "ModelMetadata": Call(_model_metadata),
    "ModelConfig": Call(_model_config),
    "ModelInfer": Call(_infer, "prediction"),
    "ModelStreamInfer": Call(_infer, "prediction"),
    "RepositoryIndex": Call(_repository_index),
    "RepositoryModelLoad": Call(_model_control),
    "RepositoryModelUnload": Call(_model_control),
}
