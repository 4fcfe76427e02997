"""convserve's own routes for predictions and embeddings."""

from collections.abc import Callable, Iterator
from typing import Any

import orjson
from starlette.types import Receive, Scope, Send

from convserve.errors import ConvserveError
from convserve.runtime.answer import Answer
from convserve.runtime.outputs import Want
from convserve_service.api.answers import admit, answer_upload, answer_uploads, describe_answer
from convserve_service.api.options import parse_query
from convserve_service.api.responses import send_body, send_pieces, to_json
from convserve_service.errors import describe
from convserve_service.models.served_model import ServedModel
from convserve_service.scheduling.lane import Outcome
from convserve_service.service import Service

PREDICT_OPTIONS = ("top_k", "min_confidence", "version")
EMBED_OPTIONS = ("version",)


async def predict(service: Service, scope: Scope, receive: Receive, send: Send, name: str | None = None) -> None:
    options = parse_query(scope["query_string"], PREDICT_OPTIONS)
    model = service.store.get(name, options.version)
    headers, lease = admit(service, model, scope)
    with lease:
        answer = await answer_upload(service, model, headers, receive, lease, options.top_k, options.min_confidence)
        fields = describe_answer(model, answer, options, {"model": model.name, "version": model.version})
        await send_body(send, orjson.dumps(fields))


async def predict_batch(service: Service, scope: Scope, receive: Receive, send: Send, name: str | None = None) -> None:
    options = parse_query(scope["query_string"], PREDICT_OPTIONS)
    model = service.store.get(name, options.version)
    headers, lease = admit(service, model, scope)
    with lease:
        outcomes = await answer_uploads(service, model, headers, receive, lease, options.top_k, options.min_confidence)
        results = _results(model, outcomes, lambda answer: describe_answer(model, answer, options, {}))
        await send_pieces(send, results)


async def embed(service: Service, scope: Scope, receive: Receive, send: Send, name: str | None = None) -> None:
    model = _embedding_model(service, scope, name)
    headers, lease = admit(service, model, scope)
    with lease:
        answer = await answer_upload(service, model, headers, receive, lease, 1, want=Want.EMBEDDING)
        await send_body(send, to_json({"model": model.name, "version": model.version, "embedding": answer.embedding}))


async def embed_batch(service: Service, scope: Scope, receive: Receive, send: Send, name: str | None = None) -> None:
    model = _embedding_model(service, scope, name)
    headers, lease = admit(service, model, scope)
    with lease:
        outcomes = await answer_uploads(service, model, headers, receive, lease, 1, want=Want.EMBEDDING)
        await send_pieces(send, _results(model, outcomes, lambda answer: {"embedding": answer.embedding}))


def _embedding_model(service: Service, scope: Scope, name: str | None) -> ServedModel:
    model = service.store.get(name, parse_query(scope["query_string"], EMBED_OPTIONS).version)
    model.classifier.need_embedding()
    return model


def _results(model: ServedModel, outcomes: list[Outcome], result: Callable[[Answer], Any]) -> Iterator[bytes]:
    """A batch's JSON, an image at a time."""
    yield b'{"model":%b,"version":%b,"results":[' % (to_json(model.name), to_json(model.version))
    for position, outcome in enumerate(outcomes):
        entry = describe(outcome) if isinstance(outcome, ConvserveError) else result(outcome)
        yield (b"," if position else b"") + to_json(entry)
    yield b"]}"
