"""What a network's scores mean, and how they become probabilities. A softmax or a sigmoid is never applied twice."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from convserve.errors import ModelError
from convserve_export.graph_edits import constant

RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Dropout")
CONVERSIONS = ("Cast", "QuantizeLinear", "DequantizeLinear")
_ASSIGNMENTS = ("ScatterND", "ScatterElements")  # scores[:, 2] = ...
_JOINS = ("Concat", "SequenceConstruct", "ConcatFromSequence", *_ASSIGNMENTS)
_SQUASHES = {"Sigmoid", "Softmax", "Exp"}  # Exp is either of the others, written by hand
_COUPLINGS = {"Sub", "Neg", "ReduceSum", "ReduceL1", "LpNormalization"}  # can make sigmoids sum to 1, as in 1 - p
_UNBOUNDED = "unbounded"  # stands for a layer with weights, or the image


@dataclass(frozen=True)
class Ending:
    gives_probabilities: bool  # or else logits. Log probabilities count as logits, as their softmax is right
    multi_label: bool

    @classmethod
    def of(cls, outputs: Sequence[ir.Value], scores: NDArray[Any], multi_label: bool) -> Self:
        """From the operators that make `outputs`, and their `scores` [images, width] for some images."""
        if not np.isfinite(scores).all():
            raise ModelError("the model gives a score that is not a finite number; check --mean, --std and its weights")
        width, last = scores.shape[1], _plain(trail(outputs[0], RESHAPES + CONVERSIONS)[-1])
        operators = set().union(*map(_last_operators, outputs))
        in_range = bool(scores.min() >= -1e-3 and scores.max() <= 1 + 1e-3)
        # Where logits are overwritten with their sigmoids, only the scores show whether any logit is left.
        overwritten = "Sigmoid" in operators and not operators.isdisjoint(_ASSIGNMENTS)
        squashed = _is_squashed(operators) or (overwritten and in_range)
        sigmoids = squashed and "Sigmoid" in operators
        parts = [part for output in outputs for part in _parts(output)]
        if not squashed and (overwritten or any(_is_squashed(_last_operators(part)) for part in parts)):
            raise ModelError("the model joins probabilities and logits in one output; let all of its heads end alike")
        if sigmoids and not in_range and (multi_label or "Log" in operators):
            raise ModelError("the model rescales its sigmoids out of 0 to 1; let it end in them, or in their logits")

        # Sigmoids that are sure of one label also sum to 1, but only by chance.
        sums_to_1 = width > 1 and in_range and _sum_to_1(scores) and not (sigmoids and not operators & _COUPLINGS)
        if multi_label and (sums_to_1 or last == "LogSoftmax"):
            raise ModelError(
                "the model's probabilities sum to 1, so it picks one class; leave out --multi-label, or export the "
                "network without its softmax"
            )
        if sums_to_1 or (last == "Softmax" and len(outputs) == 1):
            return cls(True, multi_label)
        if squashed and in_range:
            return cls(True, multi_label or width > 1)
        if width == 1 and in_range and not re.search("Gemm|MatMul|Add|Conv|Pool|Mean", last):
            raise ModelError(
                "the model's one output could be a logit or a probability; let it end in a linear layer or a sigmoid"
            )
        return cls(False, multi_label)

    def check_labels(self, width: int, classes: int) -> None:
        """A lone score is that of the second of two classes, unless it is a label of its own."""
        if classes == (width if self.multi_label else max(width, 2)):
            return
        advice = ""
        if width == 1 and not self.multi_label:
            advice = (
                "; a model with one output needs two, first the class for a low score. "
                "If it has an output for each label, add --multi-label"
            )
        elif width == classes + 1:
            advice = "; if the first output is TensorFlow's background class, add a label for it"
        given = "one score" if width == 1 else f"{width} scores"
        named = "is one label" if classes == 1 else f"are {classes} labels"
        raise ModelError(f"the model gives {given}, but there {named}{advice}")

    def describe(self, width: int) -> str:
        if self.multi_label:
            done = "probabilities, so nothing" if self.gives_probabilities else "logits, so a sigmoid"
            return f"Output: multi-label, with each label scored on its own. The source gives {done} was added."
        if self.gives_probabilities:
            return "Output: the source gives probabilities, so no softmax was added."
        if width == 1:
            return "Output: the source gives one logit, so a softmax over 0 and that logit was added."
        return (
            "Output: the source gives logits, so a softmax was added. For several labels an image, add --multi-label."
        )

    def apply(self, scores: NDArray[Any]) -> NDArray[np.float64]:
        """What the model file must answer, worked out apart from its graph."""
        scores = scores.astype(np.float64)
        if self.multi_label:
            return scores if self.gives_probabilities else np.exp(-np.logaddexp(0, -scores))
        if scores.shape[1] == 1:
            scores = np.hstack([1 - scores if self.gives_probabilities else 0 * scores, scores])
        if self.gives_probabilities:
            return scores
        odds = np.exp(scores - scores.max(axis=1, keepdims=True))
        return np.asarray(odds / odds.sum(axis=1, keepdims=True))


def ends_in_sigmoid(value: ir.Value) -> bool:
    operators = _last_operators(value)
    return "Sigmoid" in operators and _is_squashed(operators)


def trail(value: ir.Value, through: tuple[str, ...]) -> list[ir.Node]:
    """The nodes that made `value`, last first, back to the first one that is not of the kinds `through`."""
    node = value.producer()
    if node is None:
        raise ModelError("its output is not computed from the image")
    source = node.inputs[0] if node.op_type in through else None
    return [node, *(trail(source, through) if source is not None and source.producer() else ())]


def _parts(value: ir.Value) -> list[ir.Value]:
    """The tensors that were put side by side to make `value`."""
    parts, waiting = [], [value]
    while waiting:
        node = (value := waiting.pop()).producer()
        if node is None or node.op_type not in _JOINS + RESHAPES + CONVERSIONS:
            parts.append(value)
        else:
            waiting += filter(None, node.inputs if node.op_type in _JOINS else node.inputs[:1])
    return parts


def _last_operators(value: ir.Value) -> set[str]:
    """The operators on every way back from `value` to the nearest squashing function or layer with weights."""
    operators, seen, waiting = set(), set(), [value]
    while waiting:
        node = (value := waiting.pop()).producer()
        if value.is_graph_input():
            operators.add(_UNBOUNDED)
        if node is None or node in seen or re.match("Shape|Size|Greater|Less", node.op_type):
            continue
        seen.add(node)
        operator = _UNBOUNDED if _is_layer(node) else _plain(node)
        operators.add(operator)
        if operator not in (*_SQUASHES, _UNBOUNDED):
            waiting += filter(None, node.inputs)
    return operators


def _is_layer(node: ir.Node) -> bool:
    """A product that has no negative weight is a weighted average instead, as in an ensemble or attention pooling."""
    if node.op_type in ("Gemm", "MatMul", "Einsum"):
        weights = [constant(part) for value in filter(None, node.inputs) for part in _parts(value)]
        return any(each is not None and (each.dtype.kind != "f" or (each < 0).any()) for each in weights)
    return bool(re.search("Gemm|MatMul|Conv|^If$|^Loop$", node.op_type))


def _plain(node: ir.Node) -> str:
    return node.op_type.removeprefix("QLinear").replace("HardSigmoid", "Sigmoid")


def _is_squashed(operators: set[str]) -> bool:
    return _UNBOUNDED not in operators and bool(operators & _SQUASHES)


def _sum_to_1(scores: NDArray[Any]) -> bool:
    return np.allclose(scores.sum(axis=1, dtype=np.float64), 1, atol=2e-3)
