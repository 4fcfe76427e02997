"""A fixed backbone's features, computed once for each image."""

import torch
from torch import Tensor

from convserve_training.data.cache import CachedImages
from convserve_training.device_model import DeviceModel

MOST_VALUES = 250_000_000  # features and logits held in memory: 1 GB


class Features:
    """They are those of the weights as they are at the first call, so this is of no use once epochs have run."""

    def __init__(self, model: DeviceModel, arch: str) -> None:
        self._model, self._description = model, f"Features of {arch.removeprefix('timm/')}"
        self.most_images = MOST_VALUES // (model.head.in_features + model.head.out_features)
        self.known: dict[str, Tensor] = {}  # by the digest of the pixels

    def of(self, images: CachedImages) -> Tensor:
        """float32 [N, features]."""
        missing = {digest: at for at, digest in enumerate(images.digests) if digest not in self.known}
        if missing:
            rows = self._model.outputs(images.subset([*missing.values()]), self._model.network[:-1], self._description)
            self.known.update(zip(missing, rows, strict=True))
        found = [self.known[digest] for digest in images.digests]
        return torch.stack(found) if found else torch.empty(0, self._model.head.in_features)
