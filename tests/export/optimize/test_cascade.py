import numpy as np
import onnx
import onnx_ir as ir
import pytest

from convserve.model.card import ModelCard, ResizeRule
from convserve.runtime.cascade import margins
from convserve_export.graph_edits import add_node
from convserve_export.optimize.cascade import expected_losses, lowest_threshold
from convserve_export.optimize.cascade_graph import join, seen_by
from convserve_export.optimize.inference import predict, run, session_for
from convserve_export.optimize.passes.int8 import Quantiser
from convserve_export.optimize.passes.tokens import at_resolution


@pytest.mark.parametrize(("size", "crop"), [((24, 24), (24, 24)), ((16, 16), (16, 16)), ((12, 16), (20, 22))])
def test_each_image_gets_one_stages_answer_in_any_company(network, pictures, size, crop):
    pixels = pictures(12)
    first, second = at_resolution(network(seed=1), size), Quantiser(network(), pixels).build()
    guesses, answers = predict(first, seen_by(first, crop, pixels)), predict(second, pixels)
    threshold = float(np.median(margins(guesses)))
    unsure = margins(guesses) < threshold
    expected = np.where(unsure[:, None], answers, guesses)
    assert unsure.sum() == 6
    assert np.abs(answers - guesses).max(axis=1).min() > 1e-3

    cascade = join(first, crop, threshold, second)
    onnx.checker.check_model(ir.to_proto(cascade), full_check=True)
    session = session_for(cascade)
    for batch in (np.arange(12), np.arange(12)[::-1], unsure, ~unsure, *np.arange(12)[:, None]):
        np.testing.assert_allclose(run(session, pixels[batch])[0], expected[batch], atol=1e-5)


@pytest.mark.parametrize("multi_label", [False, True])
def test_unsure_images_get_the_mean_of_both_stages_and_further_outputs_pass_through(network, pictures, multi_label):
    pixels, ending = pictures(12), "Sigmoid" if multi_label else "Softmax"
    first, second = network(seed=1, ending=ending), network(shape=(20, 20, 3), ending=ending)
    for model in (first, second):
        embedding = add_node(model.graph, "LpNormalization", model.graph.node("flat").outputs[0])
        embedding.name, embedding.dtype, embedding.shape = "embedding", ir.DataType.FLOAT, ir.Shape(["N", 32])
        model.graph.outputs.append(embedding)
    guesses, embeddings = run(session_for(first), pixels)
    answers = predict(second, seen_by(second, (24, 24), pixels))
    sureness = np.abs(2 * guesses - 1).min(axis=1) if multi_label else margins(guesses)
    threshold = float(np.median(sureness))

    cascade = join(first, (24, 24), threshold, second, average=True, multi_label=multi_label)
    onnx.checker.check_model(ir.to_proto(cascade), full_check=True)
    assert [output.name for output in cascade.graph.outputs] == ["probabilities", "embedding"]
    found = run(session_for(cascade), pixels)
    expected = np.where(sureness[:, None] < threshold, (guesses + answers) / 2, guesses)
    np.testing.assert_allclose(found[0], expected, atol=1e-5)
    np.testing.assert_allclose(found[1], embeddings, atol=1e-6)


def test_the_first_stage_sees_the_middle(network, pictures):
    pixels = pictures(2)
    assert (seen_by(at_resolution(network(), (16, 12)), (16, 12), pixels) == pixels[:, 4:20, 6:18]).all()


@pytest.mark.parametrize(
    ("sureness", "first", "second", "allowed", "expected"),
    [
        ([0.9, 0.1, 0.7, 0.5], [0, 1, 0, 1], [0, 0, 0, 0], 0.0, (0.6, 0.5)),
        ([0.9, 0.1, 0.7, 0.5], [0, 1, 0, 1], [0, 0, 0, 0], 0.25, (0.3, 0.25)),
        ([0.9, 0.1, 0.7, 0.5], [0, 1, 0, 1], [0, 0, 0, 0], 0.5, (0.05, 0)),
        ([0.9, 0.1, 0.7, 0.5], [0, 1, 0, 1], [0, 1, 0, 0], 0.25, (0.6, 0.5)),  # the second stage spends it all
        ([0.9, 0.1, 0.7, 0.5], [0, 1, 0, 1], [0, 1, 0, 0], 0.2, None),
        ([0.9, 0.1, 0.7, 0.5], [1, 0, -1, 0], [0, 0, 0, 0], 0.1, (1.45, 1)),  # later luck does not make up for a loss
        ([1.0, 1.0, 1.0, 0.5], [0, 1, 0, 0], [0, 0, 0, 0], 0.1, (1, 1)),  # a tie goes on as a whole
    ],
)
def test_the_threshold_spends_no_more_than_is_allowed(sureness, first, second, allowed, expected):
    found = lowest_threshold(np.array(sureness, np.float32), np.array(first), np.array(second), allowed)
    assert found == (expected and pytest.approx(expected, abs=1e-6))


@pytest.mark.parametrize("multi_label", [False, True])
def test_a_near_tie_costs_less_than_a_sure_answer_that_is_lost(multi_label):
    reference = np.array([[0.9, 0.1], [0.55, 0.45], [0.9, 0.1]], np.float32)
    outputs = np.array([[0.6, 0.4], [0.45, 0.55], [0.45, 0.55]], np.float32)
    card = ModelCard(labels=["a", "b"], resize=ResizeRule(height=8, width=8), multi_label=multi_label)
    same, near_tie, lost = expected_losses(card, reference, outputs, labelled=True)
    assert 0 == same < near_tie < lost / 10
    assert expected_losses(card, reference, outputs, labelled=False).tolist() == [0, 1, 1]


def test_the_first_stage_is_scaled_in_a_form_that_every_provider_has(network, pictures):
    first, pixels = at_resolution(network(), (12, 12)), pictures(2)
    cascade = ir.to_proto(join(first, (24, 24), 0.5, network()))
    types = {
        value.name: value.type.tensor_type for value in onnx.shape_inference.infer_shapes(cascade).graph.value_info
    }
    (resize,) = (types[node.input[0]] for node in cascade.graph.node if node.op_type == "Resize")
    assert (resize.elem_type, resize.shape.dim[1].dim_value) == (onnx.TensorProto.FLOAT, 3)
    halved = pixels.reshape(2, 12, 2, 12, 2, 3).mean(axis=(2, 4))
    assert np.abs(seen_by(first, (24, 24), pixels) - halved).max() < 1.5
