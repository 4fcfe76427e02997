"""What `train` leaves is optimised already, and is as good an input as any other model."""

import shutil

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from convserve import Classifier, layer_report
from convserve.explain.inspector import Inspector
from convserve.model.file import save_model
from convserve.model.subgraphs import split_cascade
from convserve_export.graph_edits import serialised
from convserve_export.optimize import pipeline
from convserve_export.optimize.cascade_graph import join
from convserve_export.optimize.passes.int8 import Quantiser
from convserve_export.optimize.sources import load_sources
from convserve_export.optimize.variants import stage_of

pytestmark = pytest.mark.usefixtures("last_variant_wins")


def optimize(source, data, out, **options):
    return pipeline.optimize(source, data, out, **{"keep": 0.9, "agree": 0.9, "engine": "onnxruntime", **options})


@pytest.fixture
def run(network, source, pictures, tmp_path):
    """A run folder whose model is a float network, averaged with an int8 one where it is unsure."""
    (tmp_path / "run").mkdir()
    card, plain = Classifier(source).card, network(width=48)
    card.stages = [stage_of("cnn", serialised(plain)), stage_of("big", serialised(plain), 0.3)]
    cascade = join(plain, (24, 24), 0.5, Quantiser(plain, pictures(32)).build(), average=True)
    save_model(ir.to_proto(cascade), card, tmp_path / "run" / "model.onnx")
    return tmp_path / "run"


def test_an_int8_file_is_not_rounded_twice(source, data, tmp_path):
    once, twice = tmp_path / "once.onnx", tmp_path / "twice.onnx"
    first = optimize(source, data, once)
    assert [trial.name for trial in optimize(once, data, twice).trials] == ["as given"]
    assert onnx.load(twice).graph == onnx.load(once).graph
    assert Classifier(twice).card.optimization == first

    assert "cascade" in optimize(once, data, twice, cascade=source).chosen
    assert [stage["name"] for stage in layer_report(twice)["stages"]] == [f"{source.parent.name}/net.onnx", "net.onnx"]

    assert "cascade" in optimize(once, data, twice, cascade=16, keep=0.8).chosen
    assert [stage["input_shape"] for stage in layer_report(twice)["stages"]] == [[16, 16, 3], [24, 24, 3]]


def test_a_run_folders_cascade_is_planned_again_and_still_averages(run, data, pictures, tmp_path):
    record = optimize(run, data, tmp_path / "fast.onnx")
    assert (record.trials[0].name, record.chosen.split()[-1]) == ("as given", "cascade")
    assert split_cascade(onnx.load(tmp_path / "fast.onnx")).rule.averages
    assert layer_report(tmp_path / "fast.onnx")["layers"] == layer_report(run)["layers"]
    ours, theirs = (Inspector(Classifier(path)) for path in (tmp_path / "fast.onnx", run))
    for stage in ("cnn", "big"):
        maps, expected = (each.feature_maps(pictures(1)[0], "logits", stage)[1] for each in (ours, theirs))
        np.testing.assert_allclose(maps, expected, atol=0.5)


def test_with_few_images_a_cascade_stays_as_it_is(run, data, tmp_path):
    assert "so the model is kept" in optimize(run, data / "train", tmp_path / "same.onnx").reason
    assert onnx.load(tmp_path / "same.onnx").graph == onnx.load(run / "model.onnx").graph


def test_another_runs_cascade_lends_its_first_stage(source, run, data, tmp_path):
    assert "cascade" in optimize(source, data, tmp_path / "fast.onnx", cascade=run).chosen
    assert [stage["name"] for stage in layer_report(tmp_path / "fast.onnx")["stages"]] == ["cnn", "net.onnx"]


def test_a_gpu_starts_from_the_runs_float_model_if_it_is_there(source, run, tmp_path):
    (given,) = load_sources([run / "model.onnx"])
    assert given.is_for_cpus
    assert pipeline._for_gpus(given, tmp_path / "fast.onnx") is given
    shutil.copy(source, run / "fp32.onnx")
    assert not pipeline._for_gpus(given, tmp_path / "fast.onnx").is_for_cpus
