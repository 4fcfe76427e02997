"""The networks that `train` offers: a small CNN trained from scratch, and any pretrained timm model."""

from collections import OrderedDict

import timm
from torch import Tensor, nn

from convserve_export.timm_models import timm_name

SMALL = "small"
DEFAULT_BACKBONE = "timm/resnet18.a1_in1k"


def _conv(inputs: int, outputs: int) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(OrderedDict(conv=conv, norm=nn.BatchNorm2d(outputs), relu=nn.ReLU(inplace=True)))


class _Stage(nn.Module):
    """Halve the picture, widen it, and refine it through a residual convolution."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.pool = nn.MaxPool2d(2, ceil_mode=True)  # ceil_mode: any picture size fits
        self.widen = _conv(inputs, outputs)
        self.refine = _conv(outputs, outputs)

    def forward(self, x: Tensor) -> Tensor:
        x = self.widen(self.pool(x))
        return x + self.refine(x)  # type: ignore[no-any-return]


def small_cnn(classes: int) -> nn.Module:
    """Seven convolutions and 0.7 million parameters, for pictures of up to 64 pixels."""
    return nn.Sequential(
        OrderedDict(
            stem=_conv(3, 32),
            stage1=_Stage(32, 64),
            stage2=_Stage(64, 128),
            stage3=_Stage(128, 160),
            pool=nn.AdaptiveAvgPool2d(1),
            flatten=nn.Flatten(),
            head=nn.Linear(160, classes),
        )
    )


def untrained(arch: str, classes: int) -> nn.Module:
    """The structure alone, for a checkpoint's weights."""
    return small_cnn(classes) if arch == SMALL else timm.create_model(timm_name(arch), num_classes=classes)
