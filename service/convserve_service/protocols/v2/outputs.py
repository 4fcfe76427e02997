"""The output tensors of a v2 answer.

Metadata lists `probabilities` alone, because Triton's image_client.py refuses a model with more than one output.
"""

import asyncio
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import orjson

from convserve.model.card import EMBEDDING_NAME, OUTPUT_NAME
from convserve.runtime.answer import Answer
from convserve.runtime.outputs import Want
from convserve_service.api.answers import ranking_of
from convserve_service.api.records import decision_of
from convserve_service.api.responses import CHUNK_BYTES, to_json
from convserve_service.errors import RequestError
from convserve_service.models.served_model import ServedModel

DECISION_NAME, LABELS_NAME = "decision", "labels"
_COPIES = 3  # of a tensor's bytes at once: its pieces, their join, and the message


class RequestedOutput(NamedTuple):
    name: str
    binary: bool = True
    classes: int = 0  # the `classification` parameter


class OutputTensor(NamedTuple):
    name: str
    datatype: str
    shape: list[int]
    binary: bool
    data: bytes  # in the protocol's binary layout, or as a flat JSON array


def choose_outputs(
    model: ServedModel, asked: Sequence[RequestedOutput], binary: bool, has_own_cut: bool
) -> Sequence[RequestedOutput]:
    """Those `asked` for, checked. If none is: all but the embedding, with `probabilities` first."""
    card = model.classifier.card
    usual = [OUTPUT_NAME]
    usual += [DECISION_NAME] if card.thresholds or has_own_cut else []
    usual += [LABELS_NAME] if card.multi_label else []
    offered = usual + ([EMBEDDING_NAME] if model.classifier.embedding_size else [])
    names = [output.name for output in asked]
    if EMBEDDING_NAME in names:
        model.classifier.need_embedding()
    if any(name not in offered for name in names) or len(set(names)) < len(names):
        has = f"one, {OUTPUT_NAME!r}" if len(offered) == 1 else f"{offered}, each given once"
        raise RequestError("bad_request", f"the request asks for outputs {names!r:.100}; the model has {has}")
    for name, _, classes in asked:
        if type(classes) is not int or classes < 0 or (classes and name != OUTPUT_NAME):
            raise RequestError(
                "bad_request",
                f"classification is {classes!r:.20}; it must be a whole number, 0 or more, for {OUTPUT_NAME!r}",
            )
    return asked or [RequestedOutput(name, binary) for name in usual]


def want_of(outputs: Sequence[RequestedOutput]) -> Want:
    if all(output.name != EMBEDDING_NAME for output in outputs):
        return Want.ANSWER
    return Want.EMBEDDING if len(outputs) == 1 else Want.ANSWER | Want.EMBEDDING


def written_bytes(model: ServedModel, outputs: Sequence[RequestedOutput]) -> int:
    """About the most memory that writing these outputs takes, for each image."""
    labels, size = model.classifier.card.labels, 0
    for name, binary, classes in outputs:
        if classes or name == LABELS_NAME:
            given = labels[: classes or None]  # these stand in for the best
            size += 20 * len(given) + len("".join(given).encode())
        elif name != DECISION_NAME:
            size += (4 if binary else 14) * (len(labels) if name == OUTPUT_NAME else model.classifier.need_embedding())
    return _COPIES * size


async def write_output(
    model: ServedModel, answers: Sequence[Answer], output: RequestedOutput, min_confidence: float | None
) -> OutputTensor:
    name, binary, classes = output
    shape = [len(answers)]
    rows: Iterable[list[str]]
    if name == DECISION_NAME:
        rows = [[str(decision_of(model, answer, min_confidence)) for answer in answers]]
    elif name == LABELS_NAME:  # a tensor cannot be ragged
        rows = ([orjson.dumps(answer.labels).decode()] for answer in answers)
    elif classes:
        shape.append(min(classes, len(model.classifier.card.labels)))
        rankings = (ranking_of(model, answer, classes) for answer in answers)
        rows = ([f"{each.probability:f}:{each.index}:{each.label}" for each in ranking] for ranking in rankings)
    else:
        values = np.array([each.probabilities if name == OUTPUT_NAME else each.embedding for each in answers], "<f4")
        data = values.tobytes() if binary else to_json(values.ravel())
        return OutputTensor(name, "FP32", list(values.shape), binary, data)
    return OutputTensor(name, "BYTES", shape, binary, await _write_texts(rows, binary))


async def _write_texts(rows: Iterable[list[str]], binary: bool) -> bytes:
    pieces, unbroken = [], 0
    for row in rows:
        if binary:
            pieces.append(b"".join([len(text).to_bytes(4, "little") + text for text in map(str.encode, row)]))
        else:
            pieces.append(orjson.dumps(row)[1:-1])
        if (unbroken := unbroken + len(pieces[-1])) > CHUNK_BYTES // 4:
            unbroken = 0
            await asyncio.sleep(0)  # millions of texts take seconds, and the other requests need their turn
    return b"".join(pieces) if binary else b"[%b]" % b",".join(pieces)
