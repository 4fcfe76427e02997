"""A network on this process's device, fed from the image cache."""

import torch
from torch import Tensor, nn

from convserve.terminal import progress
from convserve_export.from_torch.source import Normalise
from convserve_training.data.cache import CachedImages
from convserve_training.distributed import Distributed
from convserve_training.recipe import Recipe

CPU_BATCH_PIXELS = 400_000  # in `outputs`: the activations of larger batches fall out of the CPU's cache


class DeviceModel:
    def __init__(self, network: nn.Sequential, recipe: Recipe, distributed: Distributed) -> None:
        self.distributed, self._precision = distributed, recipe.precision
        # Channels-last is the images' own layout, and the faster one for convolutions.
        self.network = network.to(distributed.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.head: nn.Linear = self.network[-1]
        self._normalise = Normalise(recipe.mean, recipe.std).to(distributed.device)
        width, height = recipe.size
        self.batch_size = max(1, CPU_BATCH_PIXELS * (1 if distributed.device.type == "cpu" else 16) // (width * height))

    def inputs(self, cached: CachedImages, positions: Tensor) -> Tensor:
        """Normalised float32 [N, C, H, W]. Pixels cross to the device as bytes."""
        planes: Tensor = self._normalise(cached.images(positions).to(self.distributed.device))
        return planes

    @torch.no_grad()
    def outputs(self, cached: CachedImages, part: nn.Module | None = None, description: str = "Validating") -> Tensor:
        """float32 [N, outputs] on the CPU, of the network or a `part` of it. The processes share the work."""
        module = (self.network if part is None else part).eval()
        share = torch.arange(len(cached)).tensor_split(self.distributed.size)[self.distributed.rank]
        batches = torch.split(share, self.batch_size) if len(share) else ()
        with self.distributed.autocast(self._precision):
            mine = [
                module(self.inputs(cached, batch)).float().cpu()
                for batch in progress(batches, len(batches), description)
            ]
        return torch.cat([rows for theirs in self.distributed.gather(mine) for rows in theirs])
