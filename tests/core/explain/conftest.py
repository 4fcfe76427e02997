import collections

import pytest
import torch
from torch import nn

from convserve.model.card import ModelCard, ResizeRule
from convserve_export.from_torch.exporter import export
from convserve_export.from_torch.source import TorchSource


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """A PyTorch source for images of 24 rows and 32 columns, and the path that it was exported to."""
    torch.manual_seed(0)
    layers = collections.OrderedDict(
        stem=nn.Conv2d(3, 8, (3, 5), padding=(1, 2)),
        relu=nn.ReLU(),
        pool=nn.MaxPool2d(2),
        deep=nn.Conv2d(8, 16, 3, stride=2, padding=1),
        features=nn.ReLU(),
        mean=nn.AdaptiveAvgPool2d(1),
        flat=nn.Flatten(),
        fc=nn.Linear(16, 4),
    )
    card = ModelCard(labels=list("abcd"), resize=ResizeRule(height=24, width=32))
    source = TorchSource(nn.Sequential(layers).eval(), [0.5, 0.4, 0.3], [0.2, 0.25, 0.3], card)
    path = tmp_path_factory.mktemp("inside") / "net.onnx"
    export(source, path)
    return source, path
