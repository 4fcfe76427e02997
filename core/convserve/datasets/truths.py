"""How the labels of a data set meet the classes of a model: by name, never by position."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from convserve.datasets.samples import Sample, composed, label_names, loosely, some
from convserve.errors import DataError
from convserve.model.card import ModelCard


def class_indices(samples: Sequence[Sample], card: ModelCard) -> list[int]:
    """Each sample's output index, for a model that gives one label."""
    if odd := next((sample for sample in samples if len(sample.labels) != 1), None):
        raise DataError(f"{odd.path} has {len(odd.labels)} labels, and the model gives one; use a multi-label model")
    indices = _all_indices(samples, card)
    return [indices[sample.labels[0]] for sample in samples]


def truth_matrix(samples: Sequence[Sample], card: ModelCard) -> NDArray[np.bool_]:
    """[samples, the model's classes]: whether the image has that label."""
    indices = _all_indices(samples, card)
    truths = np.zeros((len(samples), len(card.labels)), np.bool_)
    for row, sample in zip(truths, samples, strict=True):
        row[[indices[label] for label in sample.labels]] = True
    return truths


def missing_classes(samples: Sequence[Sample], card: ModelCard) -> dict[str, int]:
    """The labels that the model lacks, each with its number of images, the commonest first."""
    indices = label_indices(label_names(samples), card)
    return dict(Counter(label for each in samples for label in each.labels if label not in indices).most_common())


def known_samples(samples: Sequence[Sample], card: ModelCard) -> list[Sample]:
    """Without the images of `missing_classes`. A multi-label image stays, and loses only those labels."""
    missing = missing_classes(samples, card)
    if missing and len(missing) == len(label_names(samples)):
        raise _no_such_class(sorted(missing), card)
    return [
        sample if sample.tags is None else sample.tagged(tag for tag in sample.tags if tag not in missing)
        for sample in samples
        if sample.tags is not None or sample.name not in missing
    ]


def _all_indices(samples: Sequence[Sample], card: ModelCard) -> dict[str, int]:
    names = label_names(samples)
    indices = label_indices(names, card)
    if missing := [name for name in names if name not in indices]:
        raise _no_such_class(missing, card)
    return indices


def label_indices(names: list[str], card: ModelCard) -> dict[str, int]:
    """The output index of each name that has one. Class ids come before labels, and exact spellings before loose."""
    found: dict[str, list[int]] = {}
    for spell in (composed, loosely):
        known: dict[str, list[int]] = {}
        for index, label in enumerate(card.labels):
            known.setdefault(spell(label), []).append(index)
        known |= {spell(class_id): [index] for index, class_id in enumerate(card.class_ids or ())}
        letters = {loosely(name) for name in found if len(name) == 1}  # data with both A and a means two classes
        usable = known.keys() - letters
        found = {name: known[spell(name)] for name in names if spell(name) in usable} | found
    if ambiguous := [name for name, indices in found.items() if len(indices) > 1]:
        raise DataError(
            f"the model has several classes called {some(ambiguous)}; use the exact label, or else the class id"
        )
    return {name: index for name, (index,) in found.items()}


def _no_such_class(names: list[str], card: ModelCard) -> DataError:
    return DataError(
        f"the model has no class called {some(names)}; "
        f"name each folder or label after one of its classes: {some(card.class_ids or card.labels)}"
    )
