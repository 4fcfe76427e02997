from dataclasses import astuple
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from convserve.features.distance import UnknownScore, add_distance, read_score
from convserve.features.embedding import add_embedding
from convserve.features.graph import keep_outputs
from convserve.model.subgraphs import extract
from convserve.runtime.session import open_session

RANDOM = np.random.default_rng(0)
PIXELS = RANDOM.integers(0, 256, (5, 8, 8, 3), dtype=np.uint8)
SHAPES = {"k1": (6, 3, 3, 3), "k2": (7, 6, 3, 3), "k3": (3, 7, 1, 1), "w": (7, 3), "w1": (7, 1), "w2": (7, 2)}
SHAPES |= {"wide": (13, 3), "shift": (13,), "raw": (192, 3)}
BACKBONE = """
    floats = Cast<to=1>(image)
    planes = Transpose<perm=[0, 3, 1, 2]>(floats)
    early = Conv(planes, k1)
    late = Conv(early, k2)
    pooled = GlobalAveragePool(late)
    embedding = Flatten(pooled)
"""
HEADS = {
    "dense": "logits = MatMul(embedding, w)",
    "convolution before the pool": "map = Conv(late, k3) \n mean = GlobalAveragePool(map) \n logits = Flatten(mean)",
    "several heads": "a = MatMul(embedding, w1) \n b = MatMul(embedding, w2) \n logits = Concat<axis=1>(a, b)",
    "several depths": """mean = GlobalAveragePool(early) \n shallow = Flatten(mean)
        both = Concat<axis=1>(embedding, shallow) \n centred = Sub(both, shift) \n logits = MatMul(centred, wide)""",
    "cascade": """guesses = MatMul(embedding, w) \n top = ReduceMax<keepdims=0>(guesses) \n unsure = Less(top, top)
        logits = If(unsure) <then_branch = second () => (float[N, 3] b) { f = Flatten(planes) \n b = MatMul(f, raw) },
                             else_branch = first () => (float[N, 3] a) { a = Identity(guesses) }>""",
}


def network(head, opset=18):
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["" : {opset}]>
        net (uint8[N, 8, 8, 3] image) => (float[N, 3] probabilities) {{
            {BACKBONE} {head}
            probabilities = Softmax(logits)
        }}""")
    weights = {name: np.float32(RANDOM.normal(0, 0.05, shape)) for name, shape in SHAPES.items()}
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in weights.items())
    return model


def run(model):
    return open_session(model.SerializeToString()).run(None, {"image": PIXELS})


@pytest.mark.parametrize("opset", [11, 20])
@pytest.mark.parametrize("head", HEADS)
def test_the_embedding_is_the_deepest_pooled_features(head, opset):
    model = network(HEADS[head], opset)
    (before,), (pooled,) = run(model), run(extract(model, ["embedding"]))
    assert add_embedding(model) == add_embedding(model) == 7
    onnx.checker.check_model(model)
    probabilities, embedding = run(model)
    np.testing.assert_allclose(probabilities, before, atol=1e-6)
    np.testing.assert_allclose(embedding, pooled / np.linalg.norm(pooled, axis=1, keepdims=True), atol=1e-5)


def test_a_head_on_bare_pixels_has_no_features():
    model = network("flat = Flatten(planes) \n logits = MatMul(flat, raw)")
    before = model.SerializeToString()
    assert add_embedding(model) is None
    assert model.SerializeToString() == before


def test_an_int8_graph_has_an_embedding_and_keeps_its_answers():
    model = onnx.load(Path(__file__).parents[2] / "released" / "int8.onnx")
    shape = [dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim[1:]]
    feed = {"image": RANDOM.integers(0, 256, (4, *shape), dtype=np.uint8)}
    (before,) = open_session(model.SerializeToString()).run(None, feed)
    assert add_embedding(model) == 16
    probabilities, embedding = open_session(model.SerializeToString()).run(None, feed)
    np.testing.assert_allclose(probabilities, before, atol=1e-6)
    np.testing.assert_allclose(np.linalg.norm(embedding, axis=1), 1, atol=1e-4)


def test_the_graph_computes_the_distance_and_gives_it_up_again():
    model = network(HEADS["dense"])
    nodes, (before,) = len(model.graph.node), run(model)
    for blanks in ((), (np.float32(RANDOM.normal(0, 5, (7, 4))), np.ones(4, np.float32))):  # each replaces the last
        score = UnknownScore(*astuple(UnknownScore.fit(np.float32(RANDOM.normal(size=(30, 7)))))[:3], *blanks)
        add_distance(model, score)
    onnx.checker.check_model(model)
    assert [value.name for value in model.graph.output] == ["probabilities", "embedding", "distance"]
    _, embedding, distance = run(model)
    np.testing.assert_allclose(distance, score(embedding), rtol=1e-4)
    np.testing.assert_equal(astuple(read_score(model)), astuple(score))
    keep_outputs(model)
    assert (len(model.graph.node), read_score(model)) == (nodes, None)
    np.testing.assert_array_equal(run(model), [before])
