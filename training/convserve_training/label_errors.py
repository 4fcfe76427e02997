"""The training images whose labels are most likely wrong."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from convserve.datasets import Sample, truth_matrix
from convserve.decisions.rule import answers
from convserve.evaluation.figures import gallery
from convserve.html import Section
from convserve.model.card import ModelCard
from convserve.runtime.outputs import Probabilities
from convserve.terminal import write_csv

MOST_SHOWN = 48


class Suspect(NamedTuple):
    sample: Sample
    answer: str
    doubt: float  # 0 to 1; over a half where the model's answer is another than the label


def rank(samples: list[Sample], probabilities: Probabilities, card: ModelCard) -> list[Suspect]:
    """Every image, the most doubtful first."""
    truths, given = truth_matrix(samples, card), answers(card, probabilities)
    if card.multi_label:
        doubts = np.abs(probabilities - truths).max(axis=1)
    else:  # a confident other answer tells more than an image that is merely hard
        doubts = (1 + np.where(truths, 0, probabilities).max(axis=1) - probabilities[truths]) / 2
    return [
        Suspect(samples[at], ", ".join(card.labels[index] for index in np.flatnonzero(given[at])), float(doubts[at]))
        for at in np.argsort(-doubts, kind="stable")
    ]


def write_table(path: Path, suspects: list[Suspect]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        rows = ((str(sample.path), sample.name, answer, f"{doubt:.4f}") for sample, answer, doubt in suspects)
        write_csv(("path", "label", "answer", "doubt"), rows, file)


def section(suspects: list[Suspect], card: ModelCard, table: str, held_out: bool) -> Section:
    doubted = [each for each in suspects if each.doubt > 0.5]
    how = (
        "Each was judged by a head that had not learnt it."
        if held_out
        else "The network has learnt most of them, so it misses some wrong labels."
    )
    here = f"Here are the {min(len(doubted), MOST_SHOWN)} most doubtful. " if doubted else ""
    text = (
        f"The model disagrees with the labels of {len(doubted):,} of the {len(suspects):,} training images. {how} "
        f"{here}The file {table} ranks all {len(suspects):,}."
    )
    shown = [
        (each.sample, f"Labelled {each.sample.name or 'with nothing'}", f"looks like {each.answer or 'no label'}")
        for each in doubted[:MOST_SHOWN]
    ]
    return Section("Labels that may be wrong", [text, gallery(card.resize, shown)])
