import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

from convserve.runtime.agreement import divergences
from convserve_export.graph_edits import add_node, editable, tidy, up_to
from convserve_export.optimize.inference import predict
from convserve_export.optimize.passes.calibration import Moments, Range
from convserve_export.optimize.passes.int8 import Quantiser, quantisable
from convserve_export.optimize.passes.rounding import round_layer
from convserve_export.optimize.passes.stem import fold_stem
from convserve_export.optimize.passes.weight_layers import layers_of
from convserve_export.optimize.variants import Network, variants_of


def as_onnxruntime_runs_it(model, folder):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "optimised.onnx")
    onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), options, ["CPUExecutionProvider"])
    return onnx.load(folder / "optimised.onnx").graph


def weights_of(graph, *ops, position):
    arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    return [arrays[node.input[position]] for node in graph.node if node.op_type in ops]


def without_integer_kernels(model, pixels):
    """What the graph means: its arithmetic in float32, where nothing saturates."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), options, ["CPUExecutionProvider"])
    return session.run(None, {"image": pixels})[0]


def test_int8_is_close_and_does_not_depend_on_batch_mates(network, pictures):
    model, unseen = network(), pictures(32, seed=1)
    int8 = Quantiser(fold_stem(model, blocks=True), pictures(64)).build()
    onnx.checker.check_model(ir.to_proto(int8), full_check=True)
    together = predict(int8, unseen)
    assert divergences(predict(model, unseen), together).mean() < 0.002
    np.testing.assert_allclose(predict(int8, unseen[5:6])[0], together[5], atol=1e-5)


@pytest.mark.parametrize("in_float", [[], ["inner"], ["widen"], ["stem", "outer", "hidden"]], ids=str)
def test_no_kernel_gets_weights_that_could_saturate(network, pictures, tmp_path, in_float):
    graph = as_onnxruntime_runs_it(Quantiser(network(), pictures(8)).build(in_float=in_float), tmp_path)
    weights = weights_of(graph, "QLinearConv", "QGemm", position=3)
    assert len(weights) == 6 - len(in_float)
    assert all(2 * 255 * np.abs(weight.astype(int)).max() < 2**15 for weight in weights)


def mixer(layout, bias):
    """Pixels as tokens under three MatMuls, with the tokens' axes in the order `layout`."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 18]>
        mixer (uint8[N, 24, 24, 3] image) => (float[N, 4] probabilities) {{
            shape = Constant<value_ints = [-1, 48, 36]>()
            axis = Constant<value_ints = [{layout.index(1)}]>()
            floats = Cast<to = 1>(image)
            rows = Reshape(floats, shape)
            tokens = Transpose<perm = {layout}>(rows)
            [embed] product = MatMul(tokens, w0)
            embedded = {"Add(b0, product)" if bias else "Neg(product)"}
            bent = Tanh(embedded)
            [mix] mixed = MatMul(bent, w1)
            pooled = ReduceMean<keepdims = 0>(mixed, axis)
            [head] logits = MatMul(pooled, w2)
            probabilities = Softmax(logits)
        }}""")
    random = np.random.default_rng(0)
    for name, size, scale in ("w0", (36, 32), 1e-3), ("b0", 32, 0.5), ("w1", (32, 32), 0.5), ("w2", (32, 4), 0.3):
        values = random.normal(0, scale, size).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return editable(model)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("layout", [[0, 1, 2], [1, 0, 2]], ids=["batch first", "tokens first"])
@pytest.mark.parametrize("in_float", [[], ["embed"]], ids=str)
def test_projections_run_as_integers_that_cannot_saturate(pictures, tmp_path, layout, bias, in_float):
    model, unseen = mixer(layout, bias), pictures(16, seed=1)
    quantiser = Quantiser(model, pictures(33))
    assert quantiser.layers == ["embed", "mix"]
    int8 = quantiser.build(in_float=in_float)
    onnx.checker.check_model(ir.to_proto(int8), full_check=True)
    together = predict(int8, unseen)
    assert 0 < divergences(predict(model, unseen), together).mean() < 0.002
    np.testing.assert_allclose(predict(int8, unseen[5:6])[0], together[5], atol=1e-5)

    weights = weights_of(as_onnxruntime_runs_it(int8, tmp_path), "MatMulIntegerToFloat", position=1)
    assert len(weights) == 2 - len(in_float)
    assert all(2 * 255 * np.abs(weight.astype(int)).max() < 2**15 for weight in weights)


def test_every_head_stays_in_float():
    model = mixer([0, 1, 2], bias=True)
    graph, logits = model.graph, model.graph.node("head").outputs[0]
    other = add_node(graph, "MatMul", graph.node("head").inputs[0], np.ones((32, 4), np.float32))
    logits.consumers()[0].replace_input_with(0, add_node(graph, "Add", logits, other))
    assert [layer.name for layer in quantisable(tidy(model))] == ["embed", "mix"]


def test_the_worst_case_for_saturation_comes_out_right(network, pictures):
    def all_largest(weights):
        weights["stem.w"][:] = 0.01 / weights["scale"] / 58

    white = np.full((1, 24, 24, 3), 255, np.uint8)
    model = fold_stem(network(all_largest), blocks=True)
    int8 = up_to(Quantiser(model, np.concatenate([white, pictures(3)])).build(), ["pool"])
    expected = predict(up_to(model, ["pool"]), white)
    np.testing.assert_allclose(predict(int8, white), expected, atol=expected.max() / 100)
    np.testing.assert_allclose(predict(int8, white), without_integer_kernels(int8, white), atol=expected.max() / 200)


def test_a_tiny_filter_with_a_large_bias_does_not_overflow(network, pictures):
    def shrink(weights):
        weights["inner.w"][0] *= 1e-9
        weights["inner.b"][0] = 5

    int8 = Quantiser(network(shrink), pictures(8)).build()
    np.testing.assert_allclose(predict(up_to(int8, ["relu1"]), pictures(2))[:, 0], 5, atol=0.01)


@pytest.mark.parametrize(("name", "width"), [("inner", 16), ("inner", 144), ("grouped", 16)])
def test_rounding_beats_the_nearest_weight_and_has_no_mean_error(network, pictures, name, width):
    model = network(width=width)
    layer = next(layer for layer in layers_of(model) if layer.name == name)
    inputs = predict(up_to(model, [layer.input.name]), pictures(32))
    patches = layer.patches(inputs, 64 * 32, np.random.default_rng(0))
    moments = Moments(layer)
    moments.add(patches)
    rounded = round_layer(layer, moments, input_scale=0.05)

    def errors(whole, bias):
        change = (whole * rounded.scales[:, None, None, None] - layer.weight).reshape(layer.groups, -1, whole[0].size)
        found = np.einsum("pgk,gok->pgo", patches.reshape(len(patches), layer.groups, -1), change)
        return found.reshape(len(patches), -1) + bias - layer.bias

    ours = errors(rounded.weight, rounded.bias)
    nearest = errors(np.rint(layer.weight / rounded.scales[:, None, None, None]), layer.bias)
    assert ours.var(axis=0).mean() < 0.7 * nearest.var(axis=0).mean()
    assert np.abs(ours.mean(axis=0)).max() < np.abs(nearest.mean(axis=0)).max() / 100


@pytest.mark.parametrize("spread", [0, 1e-6, 1e-3, 1])
@pytest.mark.parametrize("count", [1, 30, 2500])
def test_an_input_that_barely_varies_has_its_true_covariance_and_is_rounded(network, spread, count):
    layer = next(layer for layer in layers_of(network()) if layer.name == "hidden")
    random = np.random.default_rng(0)
    drift = np.linspace(0, 3, count)[:, None]
    patches = (random.uniform(5, 50, 32) + spread * (random.normal(size=(count, 32)) + drift)).astype(np.float32)
    moments = Moments(layer)
    for start in range(0, count, 100):
        moments.add(patches[start : start + 100])
    expected = np.cov(patches.T, bias=True) if count > 1 else 0
    np.testing.assert_allclose(moments.covariance()[0], expected, rtol=1e-3, atol=1e-11)
    rounded = round_layer(layer, moments, input_scale=0.2)
    found = patches @ (rounded.weight * rounded.scales[:, None]).T + rounded.bias
    np.testing.assert_allclose(found, patches @ layer.weight.T + layer.bias, atol=1e-3 + 0.3 * spread)


def test_a_rare_outlier_is_clipped_unless_clipping_is_costly():
    highs = np.ones((200, 16), np.float32)
    highs[0, 0] = 10
    seen = Range(-highs / 100, highs, values=100_000)
    (fine, _), (coarse, zero) = seen.quant_params(clip_cost=8), seen.quant_params(clip_cost=1e6)
    assert 1 <= 255 * fine < 5
    assert (255 - zero) * coarse == pytest.approx(10, rel=0.01)


@pytest.mark.parametrize("tolerance", [0.01, None])
def test_a_sensitive_first_layer_is_left_in_float_without_a_search(network, pictures, capsys, tolerance):
    def swamp(weights):
        """One huge colour that nothing reads takes up the whole uint8 range of the input."""
        weights["scale"][2] *= 1e4
        weights["stem.w"][:, 2] = 0

    model, pixels = network(swamp, dilations=[2, 2], strides=[2, 2]), pictures(48)  # such a stem is never folded
    *_, whole, mixed = variants_of(Network(model, pixels, predict(model, pixels)), tolerance)
    assert (whole.name, mixed.recipe[-1]) == ("int8", "left in float: stem")
    assert "sought" not in capsys.readouterr().err


def test_the_sensitive_layer_is_found_and_left_in_float(network, pictures):
    def swamp(weights):
        """One huge feature that nothing reads takes up the whole uint8 range of the hidden layer."""
        weights["hidden.b"][0] = 300
        weights["logits.w"][:, 0] = 0

    model, pixels, unseen = network(swamp), pictures(48), pictures(32, seed=1)
    *_, whole, mixed = variants_of(Network(model, pixels, predict(model, pixels)), tolerance=0.01)
    assert mixed.recipe[-1] == "left in float: hidden"
    expected = predict(model, unseen)
    assert divergences(expected, predict(mixed.model, unseen)).mean() < 0.01
    assert divergences(expected, predict(whole.model, unseen)).mean() > 0.05
