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

from convserve.errors import ConvserveError
from convserve_service.api.auth import check_key
from convserve_service.errors import RequestError, status_of
from convserve_service.protocols.v2 import messages
from convserve_service.protocols.v2.grpc_calls import CALLS
from convserve_service.protocols.v2.grpc_schema import REQUESTS, RESPONSES, SERVICE
from convserve_service.scheduling.memory_budget import Lease
from convserve_service.service import Service
from convserve_service.settings import SettingsError
from convserve_service.telemetry.access_log import Observation

STREAM = "ModelStreamInfer"
TURN_TO_SEND_S = 1.0
_CODES = {
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.NOT_FOUND,
    408: grpc.StatusCode.DEADLINE_EXCEEDED,
    500: grpc.StatusCode.INTERNAL,
    503: grpc.StatusCode.RESOURCE_EXHAUSTED,  # not UNAVAILABLE, which clients retry at once, adding to the load
}
Context = grpc.aio.ServicerContext[bytes, bytes]


class GrpcServer:
    """Make it on the running loop. Every handler is a streaming one, as only those run before the message is read."""

    def __init__(self, service: Service) -> None:
        self._service, settings = service, service.settings
        # A message's size is unknown until all of it is in memory. So only as many are read at once as would
        # fit the upload budget at the largest size, and flow control holds back the rest.
        self._readers = asyncio.Semaphore(
            max(1, int(settings.upload_budget_mb / settings.max_body_mb / service.workers))
        )
        handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            name: grpc.stream_unary_rpc_method_handler(functools.partial(self._unary, name)) for name in CALLS
        }
        handlers[STREAM] = grpc.stream_stream_rpc_method_handler(self._stream)
        for name, call in CALLS.items():
            service.metrics.add_route(f"/{SERVICE}/{name}", call.kind)
        options = {
            "grpc.max_receive_message_length": min(int(settings.max_body_mb * 1e6), 2**31 - 1),
            # Only where the supervisor has found the port free, or a second server would silently take half the calls.
            "grpc.so_reuseport": int(service.workers > 1),
        }
        self._server = grpc.aio.server(
            handlers=[grpc.method_handlers_generic_handler(SERVICE, handlers)], options=list(options.items())
        )
        address = f"[{settings.host}]" if ":" in settings.host else settings.host
        address += f":{settings.grpc_port}"
        try:
            if settings.tls_cert:
                pair = (settings.tls_key or settings.tls_cert).read_bytes(), settings.tls_cert.read_bytes()
                self.port = self._server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
            else:
                self.port = self._server.add_insecure_port(address)
        except RuntimeError:
            raise SettingsError(f"cannot listen on {address}; choose another --grpc-port") from None

    async def start(self) -> None:
        await self._server.start()

    async def stop(self, grace_s: float) -> None:
        await self._server.stop(grace_s)

    async def _unary(self, name: str, _: object, context: Context) -> bytes:
        call = CALLS[name]
        try:
            with self._observe(name, context) as observed, Lease(self._service.uploads) as lease:
                if call.kind != "probe":
                    self._check_key(context)
                request = _parse(name, await self._read(context, take_turns=call.kind == "prediction"))
                leases = [lease] if call.kind == "prediction" else []
                answer: bytes = RESPONSES[name](
                    **await call.answer(self._service, request, *leases)
                ).SerializeToString()
                observed.status = 200
                return answer
        except ConvserveError as error:
            refusal = _refusal(error)
        await context.abort(*refusal)

    async def _stream(self, stream: AsyncIterator[bytes], context: Context) -> AsyncIterator[bytes]:
        """One request at a time. A failed one gets an error message, and the stream goes on."""
        try:
            self._check_key(context)
        except ConvserveError as error:
            await context.abort(*_refusal(error))
        async for data in stream:
            request = None
            try:
                with self._observe(STREAM, context) as observed, Lease(self._service.uploads) as lease:
                    request = _parse(STREAM, data)
                    answer: messages.Message = {
                        "infer_response": await CALLS[STREAM].answer(self._service, request, lease)
                    }
                    observed.status = 200
            except ConvserveError as error:
                answer = {"error_message": str(error), "infer_response": {"id": request.id if request else ""}}
            yield RESPONSES[STREAM](**answer).SerializeToString()

    async def _read(self, context: Context, take_turns: bool) -> bytes:
        timeout_s = self._service.settings.body_timeout_s
        try:
            async with asyncio.timeout(timeout_s), contextlib.AsyncExitStack() as reading:
                if take_turns:
                    await self._readers.acquire()
                    give_back = functools.cache(self._readers.release)  # so that it happens once
                    reading.callback(give_back)
                    # A slow sender keeps its place for a moment only, or a few could stall everyone.
                    reading.callback(asyncio.get_running_loop().call_later(TURN_TO_SEND_S, give_back).cancel)
                data = await context.read()
        except TimeoutError:
            message = f"the message did not arrive within {timeout_s:g} s (--body-timeout-s)"
            raise RequestError("request_timeout", message) from None
        if not isinstance(data, bytes):  # gRPC has refused it already, or the client has left
            raise RequestError("body_too_large", "no message arrived; it may be over the limit (--max-body-mb)")
        return data

    def _check_key(self, context: Context) -> None:
        if key := self._service.settings.api_key:
            check_key(_metadata(context).get(b"authorization", b""), key)

    def _observe(self, name: str, context: Context) -> Observation:
        return Observation(self._service.access_log, "POST", f"/{SERVICE}/{name}", _metadata(context))


def _parse(name: str, data: bytes) -> Any:
    try:
        return REQUESTS[name].FromString(data)
    except DecodeError:
        raise messages.bad("the message does not follow the Open Inference Protocol's schema") from None


def _metadata(context: Context) -> dict[bytes, bytes]:
    pairs: Any = context.invocation_metadata() or ()
    return {key.encode(): value.encode() for key, value in pairs if isinstance(value, str)}


def _refusal(error: ConvserveError) -> tuple[grpc.StatusCode, str]:
    return _CODES.get(status_of(error), grpc.StatusCode.INVALID_ARGUMENT), str(error)
