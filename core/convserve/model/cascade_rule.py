"""How a cascade joins its two stages. It is apart from `subgraphs`, which reads it, as onnx is slow to import."""

from typing import NamedTuple


class CascadeRule(NamedTuple):
    threshold: float  # the second stage runs for the images whose first answer has a smaller margin
    averages: bool = False  # their answer is the mean of both stages'; otherwise it is the second's
    multi_label: bool = False
