"""The features of the time before learned ones, written in operators that export to ONNX."""

import math
from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, conv2d, pad

from convserve.model.card import ResizeRule
from convserve_export.size import Size
from convserve_training.config import Resize
from convserve_training.data.preview import Preview
from convserve_training.networks.family import Defaults, Family, NetworkInput

CELL_PX = 8
ORIENTATIONS = 9
COLOUR_BINS = 8  # for each channel


class Hog(Family):
    defaults = Defaults(0, 256, 1e-3, 0)
    starts_from_features = True
    smallest_px, usual_px = CELL_PX, (2 * CELL_PX, 320)

    def input(self, size: Size | None, mode: Resize, preview: Preview) -> NetworkInput:
        rule = super().input(size, mode, preview).rule
        return NetworkInput(rule, [0.0] * rule.channels, [1.0] * rule.channels)  # the colour histogram has fixed levels

    def build(self, rule: ResizeRule, classes: int) -> nn.Sequential:
        features = ORIENTATIONS * (rule.height // CELL_PX) * (rule.width // CELL_PX) + rule.channels * COLOUR_BINS
        return nn.Sequential(OrderedDict(backbone=HogFeatures(), head=nn.Linear(features, classes)))


class HogFeatures(nn.Module):
    """[N, C, H, W] on a 0 to 1 scale, to histograms of oriented gradients followed by a colour histogram."""

    filters: Tensor
    levels: Tensor

    def __init__(self) -> None:
        super().__init__()
        across = torch.tensor([[0.0, 0, 0], [-1, 0, 1], [0, 0, 0]])
        angles = (torch.arange(ORIENTATIONS) * math.pi / ORIENTATIONS).view(-1, 1, 1)
        square_to_bins = angles.cos() * across.T - angles.sin() * across
        self.register_buffer("filters", torch.cat([torch.stack([across, across.T]), square_to_bins])[:, None])
        self.register_buffer("levels", torch.arange(float(COLOUR_BINS)).view(-1, 1))

    def forward(self, image: Tensor) -> Tensor:
        with torch.autocast(image.device.type, enabled=False):  # differences of neighbours need every bit
            return torch.cat([self.gradients(image).flatten(1), self.colours(image).flatten(1)], dim=1)

    def gradients(self, image: Tensor) -> Tensor:
        """[N, 9, H // 8, W // 8], each cell scaled by the contrast of the 3x3 cells around it."""
        responses = conv2d(pad(image.mean(dim=1, keepdim=True), (1, 1, 1, 1), mode="replicate"), self.filters)
        magnitude = responses[:, :2].square().sum(dim=1, keepdim=True).sqrt()
        # A gradient's part square to a bin is magnitude * sin(angle to the bin). So this vote falls from the whole
        # magnitude at the bin to 0 at the next one: interpolation between two bins, with no arctangent.
        votes = (magnitude - responses[:, 2:].abs() / math.sin(math.pi / ORIENTATIONS)).relu()
        cells = avg_pool2d(votes, CELL_PX)
        energy = avg_pool2d(pad(cells.square().sum(dim=1, keepdim=True), (1, 1, 1, 1), mode="replicate"), 3, stride=1)
        return (cells / (energy + 1e-4).sqrt() + 1e-3).sqrt()  # the root keeps one strong edge from outvoting the rest

    def colours(self, image: Tensor) -> Tensor:
        """[N, C, 8]: the root of the share of pixels near each level."""
        distances = (image.flatten(2)[:, :, None] * (COLOUR_BINS - 1) - self.levels).abs()
        return ((1 - distances).relu().mean(dim=3) + 1e-3).sqrt()
