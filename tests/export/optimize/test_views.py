"""The views and the report of an optimised file, from that file alone, against those of its source."""

import numpy as np
import onnx_ir as ir
import pytest

from convserve import Classifier, layer_report
from convserve.errors import ModelError, UnavailableViewError, UnknownLayerError
from convserve.explain.inspector import Inspector, unit_range
from convserve.features.distance import add_distance, fit_unknown
from convserve.model.card import ModelCard, Optimization, ResizeRule
from convserve.model.file import save_model
from convserve.report.profile import profiled_report
from convserve_export.graph_edits import input_shape
from convserve_export.optimize.cascade_graph import join
from convserve_export.optimize.passes.channels import drop_dead_channels
from convserve_export.optimize.passes.int8 import Quantiser
from convserve_export.optimize.passes.stem import fold_stem
from convserve_export.optimize.passes.tokens import at_resolution
from convserve_export.optimize.variants import stage_of

RECORD = Optimization.model_validate(
    dict.fromkeys(("source", "chosen", "reason", "data", "calibration_data", "machine"), "")
    | {"criterion": "kept", "required": 1, "images": 1, "calibration_images": 1, "trials": []}
)


@pytest.fixture
def saved(tmp_path):
    """(model, the sources of its stages by name) -> a model file."""

    def save(model, **sources):
        path, (height, width, _) = tmp_path / f"{len(list(tmp_path.iterdir()))}.onnx", input_shape(model)
        card = ModelCard(labels=list("abcd"), resize=ResizeRule(height=height, width=width))
        if sources:
            card.stages = [stage_of(name, saved_source.read_bytes()) for name, saved_source in sources.items()]
            card.optimization = RECORD
        save_model(ir.to_proto(model), card, path)
        return path

    return save


def inspect(path):
    return Inspector(Classifier(path, engine="onnxruntime"))


@pytest.mark.parametrize("blocks", [False, True])
@pytest.mark.parametrize("quantised", [False, True])
@pytest.mark.parametrize(
    "stem",
    [{"kernel": 5, "strides": [2, 3], "pads": [1, 2, 1, 2]}, {"kernel": 4, "strides": [4, 4]}],
    ids=["overlapping", "patches"],
)
def test_filters_and_feature_maps_are_the_sources(network, pictures, saved, stem, blocks, quantised):
    model, pixels = network(**stem), pictures(16)
    rewritten, source = fold_stem(model, blocks), saved(model)
    ours = inspect(saved(Quantiser(rewritten, pixels).build() if quantised else rewritten, net=source))
    theirs = inspect(source)
    name, filters = ours.filters()
    assert name == "stem"
    np.testing.assert_allclose(filters * [58.4, 57.1, 61], theirs.filters()[1], atol=0.05 if quantised else 1e-5)
    for name in ("planes", "normal", "stem", "pool", "relu2", "grouped", "logits"):
        (layer, maps), (entry, expected) = (each.feature_maps(pixels[0], name) for each in (ours, theirs))
        assert layer == entry
        np.testing.assert_allclose(maps, expected, atol=np.ptp(expected) * (0.1 if quantised else 1e-5))


def test_a_layer_that_is_gone_names_the_next(network, pictures, saved):
    first = at_resolution(network(), (16, 16))
    ours = inspect(saved(join(fold_stem(first), (16, 16), 0, network()), a=saved(first), b=saved(network())))
    with pytest.raises(UnavailableViewError, match=r"'normal' has no output of its own .* 'stem'"):
        ours.feature_maps(pictures(1)[0], "normal")


def test_dropped_channels_have_no_maps(network, pictures, saved):
    def kill(weights):
        weights["inner.w"][:8] = weights["inner.b"][:8] = 0

    source, pixels = saved(network(kill)), pictures(1)[0]
    maps = inspect(saved(drop_dead_channels(network(kill)), net=source)).feature_maps(pixels, "inner")[1]
    np.testing.assert_allclose(maps, inspect(source).feature_maps(pixels, "inner")[1][8:], atol=1e-5)


@pytest.mark.parametrize("in_float", [[], ["hidden"]], ids=["rounded head", "float head"])
def test_int8_keeps_the_class_activation_map(network, pictures, saved, in_float):
    source, pixels = saved(network()), pictures(16)
    int8 = saved(Quantiser(network(), pixels).build(in_float=in_float), net=source)
    method, heat = inspect(int8).heat_map(pixels[0], 1)
    assert method == "class_activation"
    np.testing.assert_allclose(heat, inspect(source).heat_map(pixels[0], 1)[1], atol=0.1)


@pytest.mark.parametrize(("threshold", "average", "answers"), [(0, False, 0), (2, False, 1), (2, True, 0)])
def test_a_cascade_shows_both_stages_and_the_heat_of_the_one_that_answers(
    network, pictures, saved, threshold, average, answers
):
    models, pixels = (network(seed=1), network()), pictures(1)[0]
    small, large = map(saved, models)
    ours = inspect(saved(join(models[0], (24, 24), threshold, models[1], average=average), small=small, large=large))
    theirs = inspect(small), inspect(large)
    method, heat = ours.heat_map(pixels, 2)
    assert method == "class_activation"
    np.testing.assert_allclose(heat, theirs[answers].heat_map(pixels, 2)[1], atol=1e-3)
    for stage, source in (None, theirs[0]), ("small", theirs[0]), ("large", theirs[1]):
        layer, maps = ours.feature_maps(pixels, "inner", stage)
        assert layer["stage"] == (stage or "small")
        np.testing.assert_allclose(maps, source.feature_maps(pixels, "inner")[1], atol=1e-5)
        np.testing.assert_array_equal(ours.filters(stage)[1], source.filters()[1])
    with pytest.raises(UnknownLayerError, match="no stage called 'huge'"):
        ours.filters("huge")


def test_the_heat_of_a_first_stage_lies_over_the_crop_that_it_saw(network, pictures, saved):
    stem = {"kernel": 2, "strides": [2, 2]}
    second, pixels = network(**stem), pictures(1)[0]
    first = at_resolution(second, (12, 12))
    heat = inspect(saved(join(first, (12, 12), 0, second), a=saved(first), b=saved(second))).heat_map(pixels, 0)[1]
    middle = inspect(saved(first)).heat_map(np.ascontiguousarray(pixels[6:18, 6:18]), 0)[1]
    assert middle.shape == (5, 5)
    assert heat.shape == (10, 10)
    assert not heat[:2].any()
    assert not heat[:, 8:].any()
    assert np.corrcoef(unit_range(heat[2:8, 2:8]).mean(axis=0)[[0, 1, 3, 4, 5]], middle.mean(axis=0))[0, 1] > 0.8


def test_a_cascade_is_profiled_and_reported_at_another_size(network, pictures, saved):
    model = network()
    source, fast = saved(model), Quantiser(fold_stem(model, blocks=True), pictures(4)).build()
    path = saved(join(fast, (24, 24), 0.5, model), small=source, large=source)
    assert layer_report(path, "3x40x32") | {"notes": []} == layer_report(source, "3x40x32")
    with pytest.raises(ModelError, match="cannot take"):
        layer_report(path, "1x40x32")
    timed = [(layer["stage"], layer["name"]) for layer in profiled_report(path)["layers"] if layer["gflops_per_s"]]
    assert {(stage, name) for stage in ("small", "large") for name in ("stem", "inner", "grouped")} <= set(timed)


def test_the_embedding_and_the_distance_are_no_layers(network, pictures, saved):
    proto, pixels = ir.to_proto(network()), pictures(1)[0]
    embeddings = np.random.default_rng(0).normal(size=(40, 32)).astype(np.float32)
    add_distance(proto, fit_unknown(embeddings).score)
    plain, rich = saved(network()), saved(ir.from_proto(proto))
    report = layer_report(rich)
    assert report | {"notes": []} == layer_report(plain)
    assert "more MACs" in report["notes"][0]
    np.testing.assert_allclose(inspect(rich).heat_map(pixels, 0)[1], inspect(plain).heat_map(pixels, 0)[1], atol=1e-4)
