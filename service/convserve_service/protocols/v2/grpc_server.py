"""The gRPC server, on the HTTP server's event loop and with its key, limits and metrics. Needs the `grpc` extra."""

import asyncio
import contextlib
import functools
import os
from collections.abc import AsyncIterator
from typing import Any

os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its own log lines are not JSON, and its errors reach us anyway

import grpc
from google.protobuf.message import DecodeError
from google.protobuf.wrappers_pb2 import Int32Value, StringValue

from convserve.errors import ConvserveError
from convserve_service.api.auth import check_key
from convserve_service.errors import OutOfMemoryError, RequestError, status_of
from convserve_service.protocols.v2 import messages
from convserve_service.protocols.v2.grpc_calls import CALLS
from convserve_service.protocols.v2.grpc_schema import REQUESTS, RESPONSES, SERVICE
from convserve_service.scheduling.memory_budget import Lease
from convserve_service.service import Service
from convserve_service.telemetry.access_log import Observation

STREAM = "ModelStreamInfer"
INFER_ROUTE = f"/{SERVICE}/ModelInfer"
HEALTH = "grpc.health.v1.Health"
MAX_FRAME_BYTES = 262_144
WATCH_EVERY_S = 0.5
_SERVING, _NOT_SERVING, _SERVICE_UNKNOWN = 1, 2, 3
_CODES = {
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.NOT_FOUND,
    408: grpc.StatusCode.DEADLINE_EXCEEDED,
    500: grpc.StatusCode.INTERNAL,
    503: grpc.StatusCode.RESOURCE_EXHAUSTED,  # not UNAVAILABLE, which clients retry at once, adding to the load
}
_OUT_OF_MEMORY = _CODES[503], str(OutOfMemoryError())
Context = grpc.aio.ServicerContext[bytes, bytes]


class GrpcServer:
    """Make it on the running loop. Every handler is a streaming one, as only those run before the message is read.

    It listens at `address`, on loopback, for the relay that puts limits and TLS in front of it.
    """

    def __init__(self, service: Service) -> None:
        self._service = service
        calls: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            name: grpc.stream_unary_rpc_method_handler(functools.partial(self._unary, name)) for name in CALLS
        }
        calls[STREAM] = grpc.stream_stream_rpc_method_handler(self._stream)
        health: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Check": grpc.unary_unary_rpc_method_handler(self._check_health),
            "Watch": grpc.unary_stream_rpc_method_handler(self._watch_health),
        }
        for name, call in CALLS.items():
            service.metrics.add_route(f"/{SERVICE}/{name}", call.kind)
        service.metrics.add_route(f"/{HEALTH}/Check", "probe")
        options = {
            "grpc.max_receive_message_length": min(int(service.settings.max_body_mb * 1e6), 2**31 - 1),
            "grpc.http2.max_frame_size": MAX_FRAME_BYTES,
            "grpc.http2.bdp_probe": 0,  # or it would let a stream that nobody is reading send megabytes ahead
            "grpc.so_reuseport": 0,
        }
        handlers = [grpc.method_handlers_generic_handler(*each) for each in ((SERVICE, calls), (HEALTH, health))]
        self._server = grpc.aio.server(handlers=handlers, options=list(options.items()))
        self.address = "127.0.0.1", self._server.add_insecure_port("127.0.0.1:0")

    async def start(self) -> None:
        await self._server.start()

    async def stop(self, grace_s: float) -> None:
        await self._server.stop(grace_s)

    async def _unary(self, name: str, _: object, context: Context) -> bytes:
        try:
            self._authorise(name, context)
            return await self._answer(name, await context.read(), context)
        except ConvserveError as error:
            refusal = code_of(error), str(error)
        except MemoryError:
            refusal = _OUT_OF_MEMORY
        await context.abort(*refusal)

    async def _stream(self, _: object, context: Context) -> None:
        """One request at a time. Between them nothing refers to the last, as grpcio's own iterator would."""
        try:
            self._authorise(STREAM, context)
        except ConvserveError as error:
            await context.abort(code_of(error), str(error))
        with contextlib.suppress(MemoryError):
            while isinstance(data := await context.read(), bytes):
                answering = self._answer(STREAM, data, context)
                del data
                await context.write(await answering)
            return
        await context.abort(*_OUT_OF_MEMORY)

    async def _answer(self, name: str, data: object, context: Context) -> bytes:
        """In a stream, a request that fails gets an error message, and the stream goes on."""
        call, request_id = CALLS[name], ""
        try:
            with self._observe(SERVICE, name, context) as observed, Lease(self._service.uploads) as lease:
                request = _parse(REQUESTS[name], data)
                request_id = request.id if name == STREAM else ""
                answering = call.answer(self._service, request, *([lease] if call.kind == "prediction" else []))
                del data, request  # each is a copy of the images, which may wait for seconds
                answer: messages.Message = {"infer_response": await answering} if name == STREAM else await answering
                observed.status = 200
        except ConvserveError as error:
            if name != STREAM:
                raise
            answer = {"error_message": str(error), "infer_response": {"id": request_id}}
        reply: bytes = RESPONSES[name](**answer).SerializeToString()
        return reply

    async def _check_health(self, data: bytes, context: Context) -> bytes:
        try:
            with self._observe(HEALTH, "Check", context) as observed:
                if (status := self._health(data)) == _SERVICE_UNKNOWN:
                    raise RequestError("not_found", f"the services are '', 'liveness' and {SERVICE!r}")
                observed.status = 200
                return Int32Value(value=status).SerializeToString()
        except ConvserveError as error:
            await context.abort(code_of(error), str(error))

    async def _watch_health(self, data: bytes, _: Context) -> AsyncIterator[bytes]:
        """It ends when the server begins to stop, which would otherwise wait for it."""
        told, stopping = None, False
        while not stopping:
            stopping, status = self._service.stopping, self._health(data)
            if status != told:
                yield Int32Value(value=(told := status)).SerializeToString()
            await asyncio.sleep(WATCH_EVERY_S)

    def _health(self, data: bytes) -> int:
        """The protocol's request is one string and its answer one number, as are protobuf's wrappers."""
        ready = self._service.check_ready
        try:
            {"": ready, SERVICE: ready, "liveness": self._service.check_live}[StringValue.FromString(data).value]()
        except (KeyError, DecodeError):
            return _SERVICE_UNKNOWN
        except RequestError:
            return _NOT_SERVING
        return _SERVING

    def _authorise(self, name: str, context: Context) -> None:
        if (key := self._service.settings.api_key) and CALLS[name].kind != "probe":
            try:
                check_key(_metadata(context).get(b"authorization", b""), key)
            except RequestError:
                with self._observe(SERVICE, name, context):
                    raise

    def _observe(self, service: str, name: str, context: Context) -> Observation:
        return Observation(self._service.access_log, "POST", f"/{service}/{name}", _metadata(context))


def code_of(error: ConvserveError) -> grpc.StatusCode:
    if error.code == "body_too_large":  # as any gRPC server answers
        return grpc.StatusCode.RESOURCE_EXHAUSTED
    return _CODES.get(status_of(error), grpc.StatusCode.INVALID_ARGUMENT)


def _parse(message_class: Any, data: object) -> Any:
    if not isinstance(data, bytes):
        raise messages.bad("the call has no message")
    try:
        return message_class.FromString(data)
    except DecodeError:
        raise messages.bad("the message does not follow the Open Inference Protocol's schema") from None


def _metadata(context: Context) -> dict[bytes, bytes]:
    pairs: Any = context.invocation_metadata() or ()
    return {key.encode(): value.encode() for key, value in pairs if isinstance(value, str)}
