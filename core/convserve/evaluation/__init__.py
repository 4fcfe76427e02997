"""How good a model file is on labelled images, measured through the same path as serving."""

from convserve.evaluation.accuracy import Evaluation, evaluate, summarise
from convserve.evaluation.recording import record

__all__ = ["Evaluation", "evaluate", "record", "summarise"]
