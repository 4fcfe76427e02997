"""Running a model on the labelled images that it was not trained on."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from convserve.datasets import Sample, known_samples, missing_classes
from convserve.errors import DataError, ImageError
from convserve.evaluation.held_out import HeldOut, TrainingImageError, left_out_note
from convserve.runtime.classifier import Answer, Classifier
from convserve.runtime.outputs import Outputs, Want
from convserve.terminal import progress


@dataclass
class LeftOut:
    unreadable: dict[str, str] = field(default_factory=dict)  # path -> cause
    trained_on: int = 0
    missing: dict[str, int] = field(default_factory=dict)  # a class that the model lacks -> its images

    def notes(self) -> list[str]:
        return [
            *([left_out_note(self.trained_on)] if self.trained_on else []),
            *(
                f"The model has no class {name!r}, which {count:,} images have; it is left out"
                for name, count in self.missing.items()
            ),
            *(f"Left out {path}: {cause}" for path, cause in self.unreadable.items()),
        ]


def score(
    classifier: Classifier, samples: Sequence[Sample], include_training: bool = False, want: Want = Want.ANSWER
) -> tuple[list[Sample], Outputs, LeftOut]:
    """The samples that could be scored, the model's outputs for those, and what became of the others."""
    card = classifier.card
    left_out, samples = LeftOut(missing=missing_classes(samples, card)), known_samples(samples, card)
    outcomes = classifier.answers([each.source for each in samples], HeldOut(card, include_training).pixels, want=want)
    scored, answers = [], list[Answer]()
    for outcome, sample in zip(progress(outcomes, len(samples), "Evaluating"), samples, strict=True):
        if isinstance(outcome, TrainingImageError):
            left_out.trained_on += 1
        elif isinstance(outcome, ImageError):
            left_out.unreadable[str(sample.path)] = str(outcome)
        else:
            scored.append(sample)
            answers.append(outcome)
    if not scored and left_out.trained_on:
        raise DataError(
            f"the model was trained on all {left_out.trained_on:,} of these images, so they cannot show how it does "
            "on new ones; give other images (`eval --include-training` scores these all the same)"
        )
    if not scored:
        path, cause = next(iter(left_out.unreadable.items()))
        raise DataError(f"none of the {len(samples)} files can be read; {path}: {cause}")
    columns = zip(*((each.probabilities, each.distance, each.embedding) for each in answers), strict=True)
    outputs = Outputs._make(None if column[0] is None else np.array(column, np.float32) for column in columns)
    return scored, outputs, left_out
