"""Random changes to a whole batch at once."""

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample


def mirrored_in(epoch: int, count: int, seed: int) -> Tensor:
    """bool [count]. Each image alternates, so two epochs show both of its sides; by chance, half would repeat."""
    return (torch.rand(count, generator=torch.Generator().manual_seed(seed)) < 0.5) ^ bool(epoch % 2)


def augment(images: Tensor, mirrored: Tensor, shift: float, zoom: float) -> Tensor:
    """Move each of float [N, C, H, W] by whole pixels, up to `shift` of its size, and enlarge it up to `zoom` times.

    With the mirroring, that is one resampling. Edges are reflected; without zoom, no pixel is blurred.
    """
    count, _, height, width = images.shape
    scale = 1 / (1 + (zoom - 1) * torch.rand(count))
    transforms = torch.zeros(count, 2, 3)
    transforms[:, 0, 0], transforms[:, 1, 1] = torch.where(mirrored, -scale, scale), scale
    for axis, size in enumerate((width, height)):
        reach = round(shift * size)
        transforms[:, axis, 2] = torch.randint(-reach, reach + 1, (count,)) * 2 / size
    grid = affine_grid(transforms.to(images.device), list(images.shape), align_corners=False)
    moved = grid_sample(images, grid, "nearest" if zoom == 1 else "bilinear", "reflection", align_corners=False)
    return moved.contiguous(memory_format=torch.channels_last)


def relight(images: Tensor, change: float) -> Tensor:
    """Scale the contrast of each of normalised [N, C, H, W] by up to `change`, and add up to twice that to it."""
    contrast, brightness = (change * (2 * torch.rand(2, len(images), 1, 1, 1) - 1)).to(images.device)
    return torch.addcmul(2 * brightness, images, 1 + contrast)


def erase(images: Tensor, share: float) -> Tensor:
    """Blank a box, `share` of each side, in each of normalised [N, C, H, W]. It may hang over the edge."""
    count, _, height, width = images.shape
    rows, columns = (
        (torch.arange(size) + 0.5 - size * torch.rand(count, 1)).abs() < share * size / 2 for size in (height, width)
    )
    return images * ~(rows[:, None, :, None] & columns[:, None, None, :]).to(images.device)
