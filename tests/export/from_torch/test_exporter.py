import numpy as np
import onnx
import pytest
import torch
from torch import nn

from convserve import Classifier
from convserve.errors import ModelError
from convserve.model.card import ModelCard, ResizeRule
from convserve_export.from_torch.exporter import export
from convserve_export.from_torch.source import TorchSource
from kit import scene

MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]


def source(*middle):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), *middle, nn.Flatten(), nn.Linear(4 * 6 * 10, 3))
    return TorchSource(network, MEAN, STD, ModelCard(labels=["a", "b", "c"], resize=ResizeRule(height=6, width=10)))


def test_the_file_alone_gives_pytorchs_answers_in_eval_mode(tmp_path):
    original = source(nn.BatchNorm2d(4), nn.Dropout(0.5))
    assert "a softmax was added" in export(original, tmp_path / "m.onnx").notes[-1]
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]

    image = np.array(scene(10, 6))
    inputs = torch.tensor((image / 255 - MEAN) / STD, dtype=torch.float32).permute(2, 0, 1)
    expected = original.network.eval()(inputs[None]).softmax(1).detach().numpy()
    assert Classifier(tmp_path / "m.onnx").run(np.array([image] * 5)) == pytest.approx(expected.repeat(5, 0), 1e-4)
    features = nn.functional.normalize(original.network[:-1](inputs[None])).detach().numpy()
    assert Classifier(tmp_path / "m.onnx").embed(image) == pytest.approx(features[0], abs=1e-5)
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


class Ends(nn.Module):
    def __init__(self, outputs, ending):
        super().__init__()
        self.dense, self.ending = nn.Linear(3 * 6 * 10, outputs), ending

    def forward(self, x):
        return self.ending(self.dense(x.flatten(1)))


@pytest.mark.parametrize(
    ("outputs", "ending", "expected"),
    [
        (3, lambda z: (z.softmax(1)[..., None, None], z), lambda z: z.softmax(1)),
        (1, lambda z: z.sigmoid().squeeze(1), lambda z: torch.cat([(-z).sigmoid(), z.sigmoid()], 1)),
        (1, lambda z: (z, -z), lambda z: torch.cat([(-z).sigmoid(), z.sigmoid()], 1)),
        (1, lambda z: {"logits": z}, lambda z: torch.cat([(-z).sigmoid(), z.sigmoid()], 1)),
    ],
)
def test_a_networks_own_softmax_or_sigmoid_is_not_applied_twice(tmp_path, outputs, ending, expected):
    network, image = Ends(outputs, ending), np.array(scene(10, 6))
    card = ModelCard(labels=list("abc")[: max(outputs, 2)], resize=ResizeRule(height=6, width=10))
    export(TorchSource(network, [0] * 3, [1] * 3, card), tmp_path / "m.onnx")
    logits = network.dense(torch.tensor(image / 255, dtype=torch.float32).permute(2, 0, 1).reshape(1, -1))
    assert Classifier(tmp_path / "m.onnx").run(image[None]) == pytest.approx(expected(logits).detach().numpy(), 1e-4)


def overwritten(logits, columns=3):
    scores = logits.clone()
    for at in range(columns):
        scores[:, at] = scores[:, at].sigmoid()
    return scores


@pytest.mark.parametrize(
    ("ending", "told"),
    [
        (lambda z: z, True),
        (lambda z: list(z.unbind(1)), True),
        (lambda z: torch.stack([column.sigmoid() for column in z.unbind(1)], 1), False),
        (lambda z: {"hat": z[:, :1].sigmoid(), "others": z[:, 1:].sigmoid()}, False),
        (overwritten, False),
    ],
)
def test_each_label_of_a_multi_label_network_gets_one_sigmoid(tmp_path, ending, told):
    network, image = Ends(3, ending), np.array(scene(10, 6))
    network.dense.bias.data = torch.tensor([4.0, -20.0, 1.0])
    card = source().card.model_copy(update={"multi_label": told})
    assert export(TorchSource(network, [0] * 3, [1] * 3, card), tmp_path / "m.onnx").card.multi_label
    logits = network.dense(torch.tensor(image / 255, dtype=torch.float32).permute(2, 0, 1).reshape(1, -1))
    found = Classifier(tmp_path / "m.onnx").run(image[None])
    assert found == pytest.approx(logits.sigmoid().detach().numpy(), abs=1e-5)


@pytest.mark.parametrize(
    ("network", "words"),
    [
        (Ends(4, lambda z: z), "gives 4 scores, but there are 3 labels"),
        (Ends(3, lambda z: torch.cat([z[:, :2].sigmoid(), z[:, 2:]], 1)), "joins probabilities and logits"),
        (Ends(3, lambda z: overwritten(z - 5, 2)), "joins probabilities and logits"),
        (nn.Conv2d(1, 3, 3), "fails on a 10x6 image.*--grey"),
        (nn.Conv2d(3, 3, (10, 6)), "fails on a 10x6 image.*width by height, so give --size 6x10"),
    ],
)
def test_a_network_that_does_not_fit_its_card_is_refused(tmp_path, network, words):
    with pytest.raises(ModelError, match=words):
        export(TorchSource(network, MEAN, STD, source().card), tmp_path / "m.onnx")
