"""A fixed backbone's features, computed once for each image."""

from functools import cached_property

import torch
from torch import Tensor

from convserve_training.data.cache import CachedImages
from convserve_training.device_model import DeviceModel
from convserve_training.memo import Memo, backbone_key
from convserve_training.recipe import Recipe

MOST_VALUES = 250_000_000  # features and logits held in memory: 1 GB


class Features:
    """They are those of the weights as they are at the first call, so this is of no use once epochs have run."""

    def __init__(self, model: DeviceModel, recipe: Recipe, memo: Memo) -> None:
        self._model, self._recipe, self.memo = model, recipe, memo
        self.most_images = MOST_VALUES // (model.head.in_features + model.head.out_features)

    @cached_property
    def key(self) -> str:
        return backbone_key(self._model.network, self._recipe)

    def of(self, images: CachedImages) -> Tensor:
        """float32 [N, features]."""
        if not images:
            return torch.empty(0, self._model.head.in_features)
        backbone, description = self._model.network[:-1], f"Features of {self._recipe.arch.removeprefix('timm/')}"
        return self.memo.of(self.key, images, lambda missing: self._model.outputs(missing, backbone, description))
