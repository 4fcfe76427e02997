"""How good a model file is on labelled pictures, measured through the same path as serving."""

from convserve.evaluation.scores import Evaluation, evaluate, record

__all__ = ["Evaluation", "evaluate", "record"]
