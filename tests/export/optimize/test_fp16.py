import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator

from convserve import Classifier
from convserve.runtime.agreement import divergences
from convserve_export.optimize import scoring, variants
from convserve_export.optimize.data import choose_images
from convserve_export.optimize.inference import predict
from convserve_export.optimize.passes.fp16 import SUMMING, Fp16Converter
from convserve_export.optimize.variants import Network, Variant
from kit import convserve


def in_float16(model):
    """The names of the nodes that compute in float16."""
    proto = ir.to_proto(model)
    onnx.checker.check_model(proto, full_check=True)
    graph = onnx.shape_inference.infer_shapes(proto).graph
    halves = {value.name for value in graph.value_info if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16}
    return {node.name for node in graph.node if node.output[0] in halves and node.op_type != "Cast"}


def rounded_at_every_step(model, pixels):
    """onnxruntime's CPU provider computes float16 graphs in float32, so it would hide an overflow."""
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(ir.to_proto(model)).run(None, {"image": pixels})[0]


def huge_in_the_middle(weights):
    weights["widen.w"] *= 1e5
    weights["widen.b"] *= 1e5
    weights["grouped.w"] /= 1e5


def test_all_but_the_normalisation_and_the_softmax_is_halved(network, pictures):
    model, unseen = network(), pictures(2, seed=1)
    converter = Fp16Converter(model, pictures(8))
    half = converter.build()
    assert in_float16(half) == {node.name for node in model.graph} - {
        *("planes", "floats", "centred", "normal", "probabilities")
    }
    assert [node.op_type for node in half.graph].count("Cast") == 3
    assert ir.to_proto(half).ByteSize() < 0.6 * ir.to_proto(model).ByteSize()
    assert 0 < divergences(predict(model, unseen), rounded_at_every_step(half, unseen)).max() < 1e-3
    assert in_float16(half) - in_float16(converter.build((*SUMMING, converter.last_layer))) == {"pooled", "logits"}


def test_what_would_overflow_stays_in_float32(network, pictures, monkeypatch):
    model, unseen = network(huge_in_the_middle), pictures(1, seed=1)
    converter = Fp16Converter(model, pictures(8))
    assert converter.too_large == ["widen", "relu3", "grouped"]
    assert divergences(predict(model, unseen), rounded_at_every_step(converter.build(), unseen)).max() < 1e-3
    monkeypatch.setattr("convserve_export.optimize.passes.fp16.LIMIT", np.inf)
    with np.errstate(over="ignore"):
        assert not np.isfinite(rounded_at_every_step(Fp16Converter(model, pictures(8)).build(), unseen)).all()


@pytest.mark.parametrize(("tolerance", "names"), [(0.01, ["fp32", "fp16"]), (0, ["fp32", "fp16", "fp16 + float"])])
def test_a_more_careful_variant_is_built_only_when_needed(network, pictures, tolerance, names):
    model, pixels = network(), pictures(8)
    built = variants.gpu_variants_of(Network(model, pixels, predict(model, pixels)), tolerance, "cpu")
    assert [variant.name for variant in built] == names


def test_a_variant_that_is_not_finite_is_ruled_out(source, network, class_folders, tmp_path, capsys):
    broken = network(width=48)
    broken.graph.initializers["logits.b"].const_value = ir.tensor(np.full(4, np.inf, np.float32))
    card = Classifier(source).card
    chosen = choose_images(class_folders(tmp_path, 10), None, card)
    trials, _ = scoring.score([Variant("fp32", network(width=48)), Variant("fp16", broken)], card, chosen)
    assert [trial.name for trial in trials] == ["fp32"]
    assert "fp16 gives no finite probabilities for 8 of the images" in capsys.readouterr().err


@pytest.mark.real_data
@pytest.mark.usefixtures("webgpu")
def test_on_a_gpu_fp16_is_timed_and_scored_there(source, class_folders, tmp_path):
    arguments = ["optimize", source, "--data", class_folders(tmp_path / "data", 50), "--out", tmp_path / "fast.onnx"]
    convserve(*arguments, "--device", "webgpu", "--force")
    record = Classifier(tmp_path / "fast.onnx").card.optimization
    assert (record.device, record.images) == ("webgpu", 40)
    assert [trial.name for trial in record.trials] == ["fp32", "fp16"]
    assert 0 < record.trials[1].divergence < 1e-3
    assert "leave out --cascade" in convserve(*arguments, "--device", "webgpu", "--cascade", 16, status=1).stderr
