"""The networks that `train` offers. Each is a Sequential whose last module is the Linear `head`."""

from collections import OrderedDict
from typing import Literal

import timm
import torch
from torch import nn

from convserve.errors import ModelError, one_line
from convserve.model.card import ResizeRule
from convserve_export.from_torch.timm import published_config, timm_name
from convserve_training.networks import layer_lists, whitened
from convserve_training.networks.hog import HogFeatures

Family = Literal["whitened", "layers", "hog", "timm"]


def family(arch: str) -> Family:
    if arch in whitened.WIDTHS:
        return "whitened"
    if arch == "hog":
        return "hog"
    return "layers" if arch in layer_lists.NAMED or layer_lists.is_list(arch) else "timm"


def build(arch: str, rule: ResizeRule, classes: int) -> nn.Sequential:
    """The network with fresh weights. Nothing but a hub model's configuration is downloaded."""
    match family(arch):
        case "whitened":
            return whitened.build(arch, rule.channels, classes)
        case "layers":
            return layer_lists.build(arch, rule, classes)
        case "hog":
            return with_head(HogFeatures(), arch, rule, classes)
        case "timm":
            return with_head(timm_backbone(arch), arch, rule, classes)


def timm_backbone(arch: str) -> nn.Module:
    """Untrained, and ending in pooled features."""
    try:
        spelled = timm_name(arch)
    except ModelError:
        ours = ", ".join([*whitened.WIDTHS, *layer_lists.NAMED, "hog"])
        raise ModelError(
            f"--arch is {arch!r}; give one of {ours}, a timm name such as resnet18, "
            "or a list of layers such as 'conv 5x5x16, pool, dense'"
        ) from None
    try:
        backbone: nn.Module = timm.create_model(spelled, num_classes=0)
    except Exception as error:  # timm and the hub client each raise their own
        raise ModelError(f"cannot build {arch}: {one_line(error)}") from error
    return backbone


def with_head(backbone: nn.Module, arch: str, rule: ResizeRule, classes: int) -> nn.Sequential:
    """timm's own heads come in many shapes; one of ours can be fitted and calibrated the same way for all."""
    try:
        # A transformer has a position embedding for one size, which timm can resample.
        if hasattr(backbone, "set_input_size") and (rule.height, rule.width) != _published_size(backbone):
            backbone.set_input_size(img_size=(rule.height, rule.width))  # type: ignore[operator]
        with torch.no_grad():
            features = backbone.eval()(torch.zeros(1, rule.channels, rule.height, rule.width))
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        raise ModelError(f"{arch} cannot take {rule.width}x{rule.height} ({one_line(error)}); see --size") from error
    return nn.Sequential(OrderedDict(backbone=backbone, head=nn.Linear(features.shape[1], classes)))


def head_of(network: nn.Sequential) -> nn.Linear:
    head = network[-1]
    assert isinstance(head, nn.Linear)
    return head


def _published_size(backbone: nn.Module) -> tuple[int, ...]:
    return tuple(published_config(backbone)["input_size"][1:])
