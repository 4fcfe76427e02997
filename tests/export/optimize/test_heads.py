import numpy as np
import pytest

from convserve_export.graph_edits import up_to
from convserve_export.optimize.heads import head_inputs, with_head
from convserve_export.optimize.inference import predict
from convserve_export.optimize.passes.int8 import Quantiser


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("quantised", [False, True])
def test_a_new_head_reads_the_features_that_it_was_fitted_to(network, pictures, engine, quantised):
    pixels, random = pictures(10), np.random.default_rng(0)
    model = Quantiser(network(), pixels).build() if quantised else network()
    before, features = predict(model, pixels), head_inputs(model, pixels, engine)
    weight, bias = random.normal(0, 0.1, (4, 32)), random.normal(size=4)
    logits = predict(up_to(with_head(model, weight, bias), ["logits"]), pixels)
    np.testing.assert_allclose(features @ weight.T + bias, logits, atol=0.05 if engine == "openvino" else 1e-5)
    assert logits.std(axis=0).min() > 0.1
    np.testing.assert_array_equal(predict(model, pixels), before)
