"""Random changes to a whole batch at once."""

import torch
from torch import Tensor


def augment(images: Tensor, flip: bool) -> Tensor:
    """Shift each of uint8 [N, H, W, C] by up to a sixteenth of its size, and mirror half of them.

    Both are a choice of rows and columns, so one gather does it all.
    """
    count, height, width, _ = images.shape
    rows, columns = _shifted(count, height), _shifted(count, width)
    if flip:
        columns = torch.where(torch.rand(count, 1) < 0.5, columns.flip(1), columns)
    return images[torch.arange(count)[:, None, None], rows[:, :, None], columns[:, None, :]]


def _shifted(count: int, size: int) -> Tensor:
    """int64 [count, size]: 0 to size - 1, moved at random and reflected at the edges."""
    reach = round(size / 16)
    moved = torch.arange(size) + torch.randint(-reach, reach + 1, (count, 1))
    return (size - 1) - ((size - 1) - moved.abs()).abs()
