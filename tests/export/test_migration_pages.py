"""The pages' own commands must give the answers of the servers that people move from."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import torchvision
from onnx import helper, numpy_helper
from PIL import Image
from torchvision import transforms

from convserve import Classifier
from convserve.imaging.preprocess import to_pixels
from kit import convserve, encode

DOCS = Path(__file__).parents[2] / "docs"
# Detail at this scale shows a crop that is a few pixels off, or another filter.
IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)).resize((400, 300))


def export_line(page):
    """The arguments of the page's `convserve export`."""
    return shlex.split(re.search(r"convserve (export .*)", (DOCS / page).read_text().replace("\\\n", ""))[1])


def given(line, option):
    return line[line.index(option) + 1]


def test_the_torchserve_page_gives_the_image_classifier_handlers_answers(tmp_path):
    line, normalise = (
        export_line("from-torchserve.md"),
        transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    )
    handler = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor(), normalise])
    # A small network in the page's one's place, and one whose newest recipe is not the handler's.
    line[1] = "torchvision/mobilenet_v2(width_mult=0.25)"
    torch.manual_seed(0)
    network = torchvision.models.mobilenet_v2(num_classes=3, width_mult=0.25)
    for _ in range(30):  # batch statistics, without which random weights answer the same to everything
        network(handler(IMAGE)[None, :, :64, :64])
    torch.save(network.state_dict(), tmp_path / given(line, "--weights"))
    names = {str(index): [f"n0000000{index}", name] for index, name in enumerate("abc")}
    (tmp_path / given(line, "--labels")).write_text(json.dumps(names))
    convserve(*line, cwd=tmp_path)

    expected = network.eval()(handler(IMAGE)[None]).softmax(1)[0].tolist()
    classifier = Classifier(tmp_path / given(line, "--out"), engine="onnxruntime")
    assert next(classifier.score([encode(IMAGE)])) == pytest.approx(expected, abs=2e-3)
    levels = transforms.Compose(handler.transforms[:2])(IMAGE)
    assert np.abs(to_pixels(IMAGE, classifier.card.resize) - np.array(levels, int)).max() <= 1


def test_the_triton_page_gives_image_clients_answers(tmp_path):
    line = export_line("from-triton.md")
    nodes = [helper.make_node("Flatten", ["x"], ["flat"]), helper.make_node("MatMul", ["flat", "w"], ["logits"])]
    weights = np.random.default_rng(0).normal(0, 0.1, (3 * 32 * 32, 3)).astype(np.float32)
    shapes = {"x": ["n", 3, 32, 32], "logits": ["n", 3]}
    ends = [[helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)] for name, shape in shapes.items()]
    graph = helper.make_graph(nodes, "parts", *ends, [numpy_helper.from_array(weights, "w")])
    (source := tmp_path / line[1]).parent.mkdir(parents=True)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10), source)
    (tmp_path / given(line, "--labels")).write_text("a\nb\nc\n")
    convserve(*line, cwd=tmp_path)

    levels = np.array(IMAGE.resize((32, 32), Image.Resampling.BILINEAR), int)
    classifier = Classifier(tmp_path / given(line, "--out"), engine="onnxruntime")
    assert np.abs(to_pixels(IMAGE, classifier.card.resize) - levels).mean() < 1  # it shrinks in two steps
    odds = np.exp((levels / 127.5 - 1).transpose(2, 0, 1).ravel() @ weights)
    assert classifier.run(levels[None].astype(np.uint8))[0] == pytest.approx(odds / odds.sum(), abs=1e-4)
