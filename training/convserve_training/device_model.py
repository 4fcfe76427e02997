"""A network on this process's device, fed from the picture cache."""

import torch
from torch import Tensor, nn

from convserve.terminal import progress
from convserve_export.from_torch.source import Normalise
from convserve_training.checkpoint import Checkpoint
from convserve_training.data.cache import Pictures
from convserve_training.distributed import Team

CPU_BATCH_PIXELS = 400_000  # in `outputs`: the activations of larger batches fall out of the CPU's cache


class Runner:
    def __init__(self, state: Checkpoint, team: Team) -> None:
        self.team, self.recipe = team, state.recipe
        # Channels-last is the pictures' own layout, and the faster one for convolutions.
        self.network = state.network.to(team.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._normalise = Normalise(self.recipe.mean, self.recipe.std).to(team.device)
        width, height = self.recipe.size
        self.batch_size = max(1, CPU_BATCH_PIXELS * (1 if team.device.type == "cpu" else 16) // (width * height))

    def inputs(self, pictures: Pictures, positions: Tensor) -> Tensor:
        """Normalised float32 [N, C, H, W]. Pixels cross to the device as bytes."""
        planes: Tensor = self._normalise(pictures.images(positions).to(self.team.device))
        return planes

    @torch.no_grad()
    def outputs(self, pictures: Pictures, part: nn.Module | None = None, description: str = "Validating") -> Tensor:
        """float32 [N, outputs] on the CPU, of the network or a `part` of it. The team shares the work."""
        module = (self.network if part is None else part).eval()
        share = torch.arange(len(pictures)).tensor_split(self.team.size)[self.team.rank]
        batches = torch.split(share, self.batch_size) if len(share) else ()
        with self.team.autocast(self.recipe.precision):
            mine = [
                module(self.inputs(pictures, batch)).float().cpu()
                for batch in progress(batches, len(batches), description)
            ]
        return torch.cat([rows for theirs in self.team.gather(mine) for rows in theirs])
