"""What must hold of a model's outputs before anyone acts on them. `name` is the model's, for the errors."""

import math

import numpy as np

from convserve.errors import ModelError
from convserve.model.card import ModelCard
from convserve.runtime.outputs import Outputs, Probabilities


def check_outputs(outputs: Outputs, images: int, card: ModelCard, name: str) -> None:
    """After every run: there is a finite row of each for each image."""
    probabilities, distance, embedding = outputs
    if probabilities.shape != (images, len(card.labels)):
        raise ModelError(
            f"{name} gave an output of shape {list(probabilities.shape)} "
            f"for {images} images and {len(card.labels)} labels"
        )
    if not np.isfinite(probabilities).all():
        raise ModelError(f"{name} gave a probability that is not a finite number")
    if distance is not None and (distance.shape != (images,) or not math.isfinite(sum(distance.tolist()))):
        raise ModelError(f"{name} gave no distance that is one finite number for each image")
    if embedding is not None and (embedding.ndim != 2 or len(embedding) != images or not np.isfinite(embedding).all()):
        raise ModelError(f"{name} gave no embedding that is one finite vector for each image")


def check_probabilities(probabilities: Probabilities, card: ModelCard, name: str) -> None:
    """At load: they are probabilities, and not logits."""
    if card.multi_label:
        if (outside := probabilities[np.abs(probabilities - 0.5) > 0.501]).size:
            raise ModelError(f"{name} gave a probability of {outside[0]:.4g}, which is not from 0 to 1")
    elif not np.allclose(total := probabilities.sum(axis=1), 1, atol=0.01):
        raise ModelError(f"{name} gave probabilities that sum to {total[0]:.4g}, not 1")
