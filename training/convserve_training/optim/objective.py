"""What training minimises. Targets are int64 [N] classes, or for several labels float32 [N, labels] of 0 and 1."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy


def loss_of(logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
    """The mean for an image."""
    if targets.ndim == 1:
        return cross_entropy(logits, targets, label_smoothing=smoothing)
    smoothed = targets + smoothing * (0.5 - targets) / targets.shape[1]
    return binary_cross_entropy_with_logits(logits, smoothed, reduction="sum") / len(targets)


def prior_of(targets: Tensor, classes: int) -> Tensor:
    """[classes], to add to the logits in training only: the log of each class's frequency.

    That explains how common a class is, so the network need not, and its own logits treat all classes alike
    (logit adjustment, Menon et al. 2021). Several labels need none, as each gets its own threshold.
    """
    if targets.ndim > 1:
        return torch.zeros(classes)
    counts = torch.bincount(targets, minlength=classes).clamp(min=1)
    return (counts / counts.max()).log()


def probabilities_of(logits: Tensor, multi_label: bool) -> Tensor:
    return logits.sigmoid() if multi_label else logits.softmax(dim=1)
