"""timm's networks, from scratch or pretrained, with the preprocessing that they were published with."""

import math
from collections import OrderedDict
from functools import cached_property

import timm
import torch
from torch import nn

from convserve.errors import ModelError, one_line
from convserve.model.card import ResizeRule
from convserve_export.from_torch.timm import create_pretrained, published_config, resize_rule, timm_name
from convserve_export.size import Size, format_size
from convserve_training.config import Resize
from convserve_training.data.preview import Preview
from convserve_training.networks.depths import Depths
from convserve_training.networks.family import Defaults, Family, NetworkInput

FEW_IMAGES = 5000  # below this, fine-tuning leaves the first half of the backbone alone
USUAL_ASPECT = 1.6  # up to this, an image may be stretched to the shape that the network was trained on
STRIDE_PX = 32


class Timm(Family):
    defaults = Defaults(30, 64, 1e-3, 1 / 16, zoom=1.3)

    def __init__(self, arch: str, depths: bool = False) -> None:
        super().__init__(arch)
        self.depths = depths

    @cached_property
    def backbone(self) -> nn.Module:
        """It ends in pooled features. Nothing but a hub model's configuration is downloaded."""
        try:
            backbone: nn.Module = timm.create_model(timm_name(self.arch), num_classes=0)
        except Exception as error:  # timm and the hub client each raise their own
            raise ModelError(f"cannot build {self.arch}: {one_line(error)}") from error
        return backbone

    def input(self, size: Size | None, mode: Resize, preview: Preview) -> NetworkInput:
        config = published_config(self.backbone)
        rule = resize_rule(self.arch, config)
        is_fixed = config.get("fixed_input_size") and not hasattr(self.backbone, "set_input_size")
        published = rule.width, rule.height
        width, height = size or (published if is_fixed or mode == "crop" else _shaped(published, preview.typical_size))
        changes = {"width": width, "height": height, "mode": mode} | ({} if mode == "crop" else {"crop_fraction": 1.0})
        return NetworkInput(rule.model_copy(update=changes), list(config["mean"]), list(config["std"]))

    def build(self, rule: ResizeRule, classes: int) -> nn.Sequential:
        """timm's own heads come in many shapes; one of ours can be fitted and calibrated the same way for all."""
        backbone, sides = self.backbone, (rule.height, rule.width)
        try:
            # A transformer has a position embedding for one size, which timm can resample.
            if hasattr(backbone, "set_input_size") and sides != tuple(published_config(backbone)["input_size"][1:]):
                backbone.set_input_size(img_size=sides)  # type: ignore[operator]
            backbone = Depths(backbone) if self.depths and Depths.can_read(backbone) else backbone
            with torch.no_grad():
                features = backbone.eval()(torch.zeros(1, rule.channels, *sides))
        except (AssertionError, RuntimeError, TypeError, ValueError) as error:
            size = format_size((rule.width, rule.height))
            raise ModelError(f"{self.arch} cannot take {size} ({one_line(error)}); see --size") from error
        return nn.Sequential(OrderedDict(backbone=backbone, head=nn.Linear(features.shape[1], classes)))


class Pretrained(Timm):
    defaults = Defaults(4, 32, 2e-4, 1 / 16, zoom=1.3)
    starts_from_features = True

    @cached_property
    def backbone(self) -> nn.Module:
        return create_pretrained(self.arch, num_classes=0)

    def optimisers(
        self, network: nn.Sequential, rate: float, dtype: torch.dtype, images: int
    ) -> list[torch.optim.Optimizer]:
        if images < FEW_IMAGES:  # early features suit any image; this halves a step too
            for weight in (weights := list(network[0].parameters()))[: len(weights) // 2]:
                weight.requires_grad_(False)
        return super().optimisers(network, rate, dtype, images)

    def set_training_mode(self, network: nn.Module) -> None:
        """The head was fitted under the published batch statistics, and small batches give worse ones."""
        for module in network.train().modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()


def _shaped(published: Size, typical: Size) -> Size:
    """About as many pixels as the network was trained on, in the shape of the images if they are long."""
    area, aspect = math.prod(published), typical[0] / typical[1]
    if 1 / USUAL_ASPECT <= aspect * published[1] / published[0] <= USUAL_ASPECT:
        return published
    short = STRIDE_PX * max(1, round(math.sqrt(area / max(aspect, 1 / aspect)) / STRIDE_PX))
    long = STRIDE_PX * round(area / short / STRIDE_PX)
    return (long, short) if aspect > 1 else (short, long)
