import numpy as np
import onnx
import pytest
import torch
from torch import nn

from convserve import Classifier
from convserve.card import ModelCard, ResizeRule
from convserve.errors import ModelError
from convserve_export.exporter import export
from convserve_export.source import Source
from kit import scene

MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]


def source(*middle):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), *middle, nn.Flatten(), nn.Linear(4 * 6 * 10, 3))
    return Source(network, MEAN, STD, ModelCard(labels=["a", "b", "c"], resize=ResizeRule(height=6, width=10)))


def test_the_file_alone_gives_pytorchs_answers_in_eval_mode(tmp_path):
    original = source(nn.BatchNorm2d(4), nn.Dropout(0.5))
    export(original, tmp_path / "m.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]

    picture = np.array(scene(10, 6))
    inputs = torch.tensor((picture / 255 - MEAN) / STD, dtype=torch.float32).permute(2, 0, 1)
    expected = original.network.eval()(inputs[None]).softmax(1).detach().numpy()
    assert Classifier(tmp_path / "m.onnx").run(np.array([picture] * 5)) == pytest.approx(expected.repeat(5, 0), 1e-4)
    assert [node.name for node in onnx.load(tmp_path / "m.onnx").graph.node if node.op_type == "Conv"] == ["0"]
    assert b"site-packages" not in (tmp_path / "m.onnx").read_bytes()


class DiffersWhenExported(nn.Module):
    def forward(self, x):
        return x * 1.1 if torch.onnx.is_in_onnx_export() else x


class LeansOnItsBatchMates(nn.Module):
    def forward(self, x):
        return x - x.mean(dim=0)


@pytest.mark.parametrize(("layer", "batch_size"), [(DiffersWhenExported(), 1), (LeansOnItsBatchMates(), 3)])
def test_nothing_is_written_if_onnx_and_pytorch_differ(tmp_path, layer, batch_size):
    (tmp_path / "m.onnx").write_text("the old model")
    with pytest.raises(ModelError, match=f"not written: at batch size {batch_size}, ONNX and PyTorch differ"):
        export(source(layer), tmp_path / "m.onnx")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["the old model"]
