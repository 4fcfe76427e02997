"""A small residual network with random weights, and images that it tells apart."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

from convserve.model.card import ModelCard, ResizeRule
from convserve.model.file import save_model
from convserve_export.graph_edits import editable, up_to
from convserve_export.optimize import pipeline, scoring
from convserve_export.optimize.inference import predict

LABELS = ["a", "b", "c", "d"]
SIZE = 24


def _images(count, seed=0, shape=(SIZE, SIZE, 3)):
    random = np.random.default_rng(seed)
    colours = random.uniform(40, 215, (count, 1, 1, shape[2]))
    patches = random.normal(0, 25, (count, 4, 4, shape[2]))
    patches = patches[:, np.arange(shape[0]) * 4 // shape[0]][:, :, np.arange(shape[1]) * 4 // shape[1]]
    return (colours + patches + random.normal(0, 8, (count, *shape))).clip(0, 255).astype(np.uint8)


def _network(change=None, shape=(SIZE, SIZE, 3), width=16, kernel=5, seed=0, opset=18, ending="Softmax", **stem):
    """An ONNX model. `change` may edit the dictionary of weights; further arguments are the stem's attributes."""
    random = np.random.default_rng(seed)
    weights = {"mean": np.array([123.7, 116.3, 103.5])[: shape[2], None, None]}
    weights["scale"] = 1 / np.array([58.4, 57.1, 61.0])[: shape[2], None, None]
    nodes = []

    def node(op, name, *inputs, **attributes):
        nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def layer(op, name, source, size, **attributes):
        weights[f"{name}.w"] = random.normal(0, (2 / np.prod(size[1:])) ** 0.5, size)
        weights[f"{name}.b"] = random.normal(0, 0.1, size[0])
        return node(op, name, source, f"{name}.w", f"{name}.b", **attributes)

    x = node("Cast", "floats", node("Transpose", "planes", "image", perm=[0, 3, 1, 2]), to=TensorProto.FLOAT)
    x = node("Mul", "normal", node("Sub", "centred", x, "mean"), "scale")
    x = layer("Conv", "stem", x, (width, shape[2], kernel, kernel), **(stem or {"strides": [2, 2], "pads": [2] * 4}))
    skip = node("MaxPool", "pool", node("Relu", "relu0", x), kernel_shape=[2, 2])
    x = node("Relu", "relu1", layer("Conv", "inner", skip, (width, width, 3, 3), pads=[1] * 4))
    x = node("Relu", "relu2", node("Add", "sum", layer("Conv", "outer", x, (width, width, 3, 3), pads=[1] * 4), skip))
    x = node("Relu", "relu3", layer("Conv", "widen", x, (2 * width, width, 1, 1)))
    x = node("Relu", "relu4", layer("Conv", "grouped", x, (2 * width, 2, 3, 3), group=width, pads=[1] * 4))
    x = node("Flatten", "flat", node("GlobalAveragePool", "pooled", x))
    x = node("Relu", "relu5", layer("Gemm", "hidden", x, (32, 2 * width), transB=1))
    node(ending, "probabilities", layer("Gemm", "logits", x, (len(LABELS), 32), transB=1))
    weights["logits.w"] *= 4
    if change:
        change(weights)

    def model():
        graph = helper.make_graph(
            nodes,
            "network",
            [helper.make_tensor_value_info("image", TensorProto.UINT8, ["N", *shape])],
            [helper.make_tensor_value_info("probabilities", TensorProto.FLOAT, ["N", len(LABELS)])],
            [numpy_helper.from_array(value.astype(np.float32), name) for name, value in weights.items()],
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)

    # Centre the logits, so that every class wins sometimes.
    logits = predict(up_to(editable(model(), opset), ["logits"]), _images(16, shape=shape))
    weights["logits.b"] -= logits.mean(axis=0)
    return model()


@pytest.fixture(scope="session")
def pictures():
    """(count, seed, shape) -> uint8 [count, H, W, C]."""
    return _images


@pytest.fixture(scope="session")
def network():
    """The arguments of `_network` -> a model that is ready for editing."""
    return lambda *arguments, **options: editable(_network(*arguments, **options), 18)


@pytest.fixture(scope="session")
def model_file():
    """(path, labels, the arguments of `_network`) -> the path of a model file."""

    def save(path, labels=LABELS, shape=(SIZE, SIZE, 3), **options):
        card = ModelCard(labels=labels, resize=ResizeRule(height=shape[0], width=shape[1], channels=shape[2]))
        card.multi_label = options.get("ending") == "Sigmoid"
        save_model(_network(shape=shape, **options), card, path)
        return path

    return save


@pytest.fixture(scope="session")
def source(model_file, tmp_path_factory):
    return model_file(tmp_path_factory.mktemp("source") / "net.onnx", width=48)


@pytest.fixture(scope="session")
def class_folders(source):
    """(folder, count, seed) -> that folder, with each image filed under the answer of `source`."""
    model = editable(onnx.load(source), 18)

    def write(folder, count, seed=0):
        pixels = _images(count, seed)
        for number, (picture, answer) in enumerate(zip(pixels, predict(model, pixels).argmax(axis=1), strict=True)):
            (folder / LABELS[answer]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(picture).save(folder / LABELS[answer] / f"{seed}-{number}.png")
        return folder

    return write


@pytest.fixture(scope="session")
def data(class_folders, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    class_folders(folder / "train", 48, seed=1)
    class_folders(folder / "val", 300, seed=2)
    return folder


@pytest.fixture
def last_variant_wins(monkeypatch):
    """Times are made up, so that what is written does not depend on this machine's speed."""

    def score(*arguments):
        trials, images = scoring.score(*arguments)
        return [each.model_copy(update={"ms_per_image": 0.5**row}) for row, each in enumerate(trials)], images

    monkeypatch.setattr(pipeline, "score", score)
