"""What each call of v2 over gRPC answers. `grpc_server.py` carries them."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from convserve_service.api.admission import make_room
from convserve_service.api.records import record_model
from convserve_service.errors import RequestError
from convserve_service.protocols.v2 import messages
from convserve_service.protocols.v2.outputs import RequestedOutput
from convserve_service.scheduling.memory_budget import Lease
from convserve_service.service import Service
from convserve_service.telemetry.metrics import Kind


class Call(NamedTuple):
    answer: Callable[..., Awaitable[messages.Message]]  # takes the service, the request and, for a prediction, a lease
    kind: Kind = "other"


async def _infer(service: Service, request: Any, lease: Lease) -> messages.Message:
    """The caller holds `lease` until the reply has been sent."""
    model = service.store.get(request.model_name, request.model_version)
    if service.access_log.log_all:
        record_model(model)
    given = messages.only_input(request.inputs)
    typed = given.contents.bytes_contents or given.contents.uint_contents
    data = next(iter(request.raw_input_contents), typed)
    tensor = messages.InputTensor(given.name, given.datatype, list(given.shape), data)
    outputs = [
        RequestedOutput(output.name, classes=_values(output.parameters).get("classification", 0))
        for output in messages.few(request.outputs, "outputs")
    ]
    asked = messages.InferRequest(
        tensor, outputs, min_confidence=messages.min_confidence_in(_values(request.parameters)), id=request.id
    )
    size = len(data) if isinstance(data, bytes) else given.ByteSize()
    del request, given, typed  # one copy less, while the job waits
    make_room(service, model, size)  # for its refusals
    lease.grow_to(size)
    tensors = await messages.infer(service, model, asked, lease)
    return {
        "model_name": model.name,
        "model_version": model.version,
        "id": asked.id,
        "outputs": [{"name": each.name, "datatype": each.datatype, "shape": each.shape} for each in tensors],
        "raw_output_contents": [each.data for each in tensors],  # tritonclient reads no other form
    }


def _values(parameters: Any) -> dict[str, Any]:
    """Each parameter's value, whichever of its types the client chose."""
    given = messages.few(parameters, "parameters").items()
    return {name: value for name, parameter in given for _, value in parameter.ListFields()}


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
