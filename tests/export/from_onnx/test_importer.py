from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization

from convserve import Classifier, layer_report
from convserve.errors import ModelError
from convserve.model.card import Thresholds
from convserve.model.labels import Labels
from convserve.runtime import engines
from convserve_export.from_onnx.importer import import_onnx
from convserve_export.spec import ExportSpec
from kit import colour_model

MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]
PIXELS = np.random.default_rng(1).integers(0, 256, (5, 8, 12, 3), np.uint8)
PLANES = ((PIXELS / 255 - MEAN) / STD).transpose(0, 3, 1, 2).astype(np.float32)


def exported(path, classes=4, layout=None, output=None, **options):
    given = ExportSpec(
        **{"labels": Labels([f"class {at}" for at in range(classes)]), "mean": MEAN, "std": STD, **options}
    )
    out = path.parent / "out" / "model.onnx"
    import_onnx(path, out, given, layout, output)
    onnx.checker.check_model(out, full_check=True)
    return Classifier(out)


def bare(path, inputs, batch=1):
    """The first output for each image alone, straight from onnxruntime."""
    session = onnxruntime.InferenceSession(path)
    feeds = ({session.get_inputs()[0].name: np.array([one] * batch)} for one in inputs)
    return np.array([session.run(None, feed)[0].reshape(batch, -1)[0] for feed in feeds], np.float64)


def softmax(logits):
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return odds / odds.sum(axis=1, keepdims=True)


def features(path, tensor, batch=1):
    """An inner tensor of the source for each image alone, at length 1."""
    model = onnx.load(path)
    model.graph.output.insert(0, helper.make_empty_tensor_value_info(tensor))
    values = bare(model.SerializeToString(), PLANES, batch)
    return values / np.linalg.norm(values, axis=1, keepdims=True)


def operators(classifier):
    return [node.op_type for node in onnx.load(classifier.path).graph.node]


def assert_same_costs(classifier, path):
    ours, theirs = layer_report(classifier.path), layer_report(path)
    assert ours["unknown"] == []
    assert [ours["totals"][key] for key in ("macs", "parameters")] == [
        theirs["totals"][key] for key in ("macs", "parameters")
    ]
    fields = [[layer["receptive_field"] for layer in each["layers"] if layer["macs"]] for each in (ours, theirs)]
    assert fields[0] == fields[1]


@pytest.mark.parametrize("opset", [7, 11, 21])
@pytest.mark.parametrize("bgr", [False, True])
@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_layouts_channel_orders_and_opsets(foreign, layout, bgr, opset):
    path = foreign(("n", 3, 8, 12) if layout == "nchw" else (None, 8, 12, 3), layout, opset=opset)
    planes = PLANES[:, ::-1] if bgr else PLANES
    expected = softmax(bare(path, planes if layout == "nchw" else planes.transpose(0, 2, 3, 1)))
    classifier = exported(path, bgr=bgr)
    np.testing.assert_allclose(classifier.run(PIXELS), expected, rtol=1e-4)
    assert_same_costs(classifier, path)


def test_an_opset_that_onnxruntime_no_longer_runs(foreign):
    expected = softmax(bare(foreign(), PLANES))
    np.testing.assert_allclose(exported(foreign(opset=6)).run(PIXELS), expected, rtol=1e-4)


@pytest.mark.parametrize(("shape", "layout"), [((1, 1, 8, 12), "nchw"), ((1, 8, 12, 1), "nhwc"), (("n", 8, 12), "nhw")])
def test_grey(foreign, shape, layout):
    path, grey = foreign(shape, layout), PIXELS[..., :1]
    expected = softmax(bare(path, ((grey / 255 - 0.5) / 0.25).astype(np.float32).reshape(-1, *shape[1:])))
    np.testing.assert_allclose(exported(path, mean=[0.5] * 3, std=[0.25]).run(grey), expected, rtol=1e-4)
    with pytest.raises(ModelError, match="takes grey images"):
        exported(path)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 5e-3), (np.float64, 1e-6)])
@pytest.mark.parametrize("ending", [(), ["Softmax"]])
def test_other_float_types(foreign, dtype, tolerance, ending):
    if dtype == np.float64:  # onnxruntime has no such Conv, so files cast their input
        path = foreign(ending=ending)
        model = onnx.load(path)
        model.graph.input[0].type.tensor_type.elem_type, model.graph.node[0].input[0] = TensorProto.DOUBLE, "single"
        model.graph.node.insert(0, helper.make_node("Cast", ["input"], ["single"], to=TensorProto.FLOAT))
        onnx.save(model, path)
    else:
        path = foreign(dtype=dtype, ending=ending)
    found, scores = exported(path).run(PIXELS), bare(path, PLANES.astype(dtype))
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, scores if ending else softmax(scores), atol=tolerance)


@pytest.mark.parametrize(("dtype", "shift"), [(np.uint8, 0), (np.int8, 128), (np.int32, 0)])
@pytest.mark.parametrize("told", [{"mean": None, "std": None}, {"mean": [0, 0, 0], "std": [1, 1, 1]}])
def test_an_integer_input_gets_the_pixels_themselves(foreign, dtype, shift, told):
    path = foreign(("n", 8, 12, 3), "nhwc", dtype=dtype, gain=0.01, names=("image", "probabilities"))
    expected = softmax(bare(path, (PIXELS.astype(int) - shift).astype(dtype)))
    np.testing.assert_allclose(exported(path, **told).run(PIXELS), expected, rtol=1e-4)
    with pytest.raises(ModelError, match="leave out --mean and --std"):
        exported(path)


@pytest.mark.parametrize("ending", [["Softmax"], ["Softmax", "Identity"], ["Softmax", "Squeeze"], ["Softmax", "Abs"]])
def test_a_softmax_is_not_applied_twice(foreign, ending):
    path = foreign(ending=ending)
    classifier = exported(path)
    np.testing.assert_allclose(classifier.run(PIXELS), bare(path, PLANES), rtol=1e-4)
    assert operators(classifier).count("Softmax") == 1


def test_log_probabilities(foreign):
    path = foreign(ending=["LogSoftmax"])
    np.testing.assert_allclose(exported(path).run(PIXELS), np.exp(bare(path, PLANES)), rtol=1e-4)


@pytest.mark.parametrize("ending", [(), ["Sigmoid"], ["Sigmoid", "Squeeze"]])
def test_one_output_is_the_second_of_two_classes(foreign, ending):
    chance = bare(foreign(classes=1, ending=["Sigmoid"]), PLANES)
    found = exported(foreign(classes=1, ending=ending), classes=2).run(PIXELS)
    np.testing.assert_allclose(found, np.hstack([1 - chance, chance]), atol=1e-5)


@pytest.mark.parametrize(
    ("batch", "options", "loops"),
    [
        (1, {"flatten": [1, 360]}, False),
        (1, {"flatten": [1, -1], "opset": 8}, False),
        (4, {"flatten": [4, -1]}, False),
        (1, {"axis": 0}, True),
        (1, {"axis": 0, "opset": 7, "ending": ["Softmax"]}, True),
        (2, {"ending": [("LpNormalization", {"axis": 0}), "Exp"]}, True),
        ("n", {"ending": [("MeanVarianceNormalization", {"axes": [0, 1]})]}, True),
    ],
)
def test_any_batch_size_gives_each_images_own_answer(foreign, batch, options, loops):
    path = foreign((batch, 3, 8, 12), **options)
    scores = bare(path, PLANES, copies := batch if isinstance(batch, int) else 1)
    classifier = exported(path)
    expected = scores if options.get("ending") == ["Softmax"] else softmax(scores)
    np.testing.assert_allclose(classifier.run(PIXELS), expected, rtol=1e-4)
    assert ("Loop" in operators(classifier)) == loops
    np.testing.assert_allclose(classifier.embed(PIXELS), features(path, "t2", copies), atol=1e-5)
    assert layer_report(classifier.path)["totals"]["macs"] == 6 * 27 * 60 + 360 * 4


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.feeds = iter([{"input": PLANES}])

    def get_next(self):
        return next(self.feeds, None)


def quantised(path, form):
    out = path.with_name("quantised.onnx")
    if form == "dynamic":
        quantization.quantize_dynamic(path, out, weight_type=quantization.QuantType.QUInt8)
    else:
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(
            path, out, Calibration(), quantization.QuantFormat[form], activation_type=unsigned, weight_type=unsigned
        )
    return out


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
@pytest.mark.parametrize("ending", [(), ["Softmax"]])
def test_quantised(foreign, form, ending):
    path = quantised(foreign(ending=ending), form)
    classifier, scores = exported(path), bare(path, PLANES)
    np.testing.assert_allclose(classifier.run(PIXELS), scores if ending else softmax(scores), rtol=1e-4)
    np.testing.assert_allclose(classifier.embed(PIXELS), features(foreign(), "t2"), atol=5e-3)
    assert_same_costs(classifier, path)


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_a_rounded_softmax_over_many_classes_sums_to_1(foreign, form):
    path = quantised(foreign(classes=1000, ending=["Softmax"], gain=0.3), form)
    found, rounded = exported(path, classes=1000).run(PIXELS), bare(path, PLANES)
    assert rounded.sum(axis=1).max() < 0.9
    np.testing.assert_allclose(found.sum(axis=1), 1, atol=1e-4)
    np.testing.assert_allclose(found, rounded, atol=1 / 255)


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_quantised_from_end_to_end_as_tflite_converts(foreign, form):
    path = quantised(foreign(), form)
    expected, model = softmax(bare(path, PLANES)), onnx.load(path)
    graph = model.graph
    first = next(node for node in graph.node if "input" in node.input)
    last = next(node for node in graph.node if "output" in node.output)
    graph.input[0].CopyFrom(helper.make_tensor_value_info(first.output[0], TensorProto.UINT8, ["n", 3, 8, 12]))
    graph.output[0].CopyFrom(helper.make_tensor_value_info(last.input[0], TensorProto.UINT8, ["n", 4]))
    graph.node.remove(first)
    graph.node.remove(last)
    onnx.save(model, path)
    np.testing.assert_allclose(exported(path).run(PIXELS), expected, rtol=1e-4)


def test_external_weights_move_inside(foreign):
    path = foreign()
    expected = softmax(bare(path, PLANES))
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights.data", size_threshold=100)
    out = exported(path).path
    path.with_name("weights.data").unlink()
    np.testing.assert_allclose(Classifier(out).run(PIXELS), expected, rtol=1e-4)
    with pytest.raises(ModelError, match=r"another file, which cannot be read.*weights\.data"):
        exported(path)


def test_an_open_size_must_be_given_and_must_fit(foreign):
    path = foreign(("n", "c", "h", "w"), flatten="pool")
    with pytest.raises(ModelError, match="add --layout"):
        exported(path, size=(12, 8))
    with pytest.raises(ModelError, match="add --size"):
        exported(path, layout="nchw")
    with pytest.raises(ModelError, match=r"\(Conv\) cannot take 3x2x2"):
        exported(path, layout="nchw", size=(2, 2))
    found = exported(path, layout="nchw", size=(12, 8)).run(PIXELS)
    np.testing.assert_allclose(found, softmax(bare(path, PLANES)), rtol=1e-4)


def test_the_scores_are_found_among_several_outputs(foreign):
    path = foreign()
    expected, model = softmax(bare(path, PLANES)), onnx.load(path)
    model.graph.node.append(helper.make_node("ArgMax", ["output"], ["winner"], axis=1))
    model.graph.output.insert(0, helper.make_tensor_value_info("winner", TensorProto.INT64, ["n", 1]))
    model.graph.output.insert(0, helper.make_tensor_value_info("t2", TensorProto.FLOAT, ["n", 360]))
    onnx.save(model, path)
    np.testing.assert_allclose(exported(path).run(PIXELS), expected, rtol=1e-4)

    model.graph.node.append(helper.make_node("Neg", ["output"], ["auxiliary"]))
    model.graph.output.insert(0, helper.make_tensor_value_info("auxiliary", TensorProto.FLOAT, ["n", 4]))
    onnx.save(model, path)
    with pytest.raises(ModelError, match=r"'auxiliary' with 4 values.*--output"):
        exported(path)
    np.testing.assert_allclose(exported(path, output="output").run(PIXELS), expected, rtol=1e-4)


def test_labels_that_ultralytics_stores_are_used(foreign):
    model = onnx.load(path := foreign(classes=2))
    helper.set_model_props(model, {"names": "{0: 'ant', 1: 'bee'}"})
    onnx.save(model, path)
    assert exported(path, labels=None).card.labels == ["ant", "bee"]


def test_the_check_uses_onnxruntime_even_where_another_engine_would_be_faster(tmp_path, monkeypatch):
    monkeypatch.setattr(engines, "has_openvino", lambda: pytest.fail("another engine was considered"))
    slow = colour_model(tmp_path / "slow.onnx", ballast=2)
    assert import_onnx(slow, tmp_path / "m.onnx", ExportSpec()).difference < 1e-5


def test_a_model_file_can_be_given_other_labels(colours, tmp_path):
    import_onnx(colours, tmp_path / "german.onnx", ExportSpec(labels=Labels(["rot", "grün", "blau"])))
    before, after = Classifier(colours), Classifier(tmp_path / "german.onnx")
    assert after.card == before.card.model_copy(update={"labels": ["rot", "grün", "blau"]})
    np.testing.assert_array_equal(after.run(PIXELS[:, :, :8]), before.run(PIXELS[:, :, :8]))


@pytest.mark.parametrize(("given", "kept"), [({"labels": Labels(list("xyz"))}, True), ({"resize": "pad"}, False)])
def test_thresholds_outlast_new_labels_but_not_a_new_resize_rule(tmp_path, given, kept):
    source = colour_model(tmp_path / "old.onnx", features=True, thresholds=Thresholds(accept=0.8, unknown=0.3))
    import_onnx(source, tmp_path / "new.onnx", ExportSpec(**given))
    before, after = Classifier(source), Classifier(tmp_path / "new.onnx")
    assert (after.card.thresholds, after.has_distance) == (before.card.thresholds if kept else None, kept)
    np.testing.assert_array_equal(after.embed(PIXELS[:, :, :8]), before.embed(PIXELS[:, :, :8]))


@pytest.mark.parametrize("name", ["plain", "int8", "cascade"])
def test_a_released_file_gains_an_embedding_and_keeps_its_answers(tmp_path, name):
    before = Classifier(Path(__file__).parents[2] / "released" / f"{name}.onnx", engine="onnxruntime")
    size = import_onnx(before.path, tmp_path / "m.onnx", ExportSpec()).embedding_size
    assert (size is None) == (name == "cascade")  # whose first stage is one linear layer
    after = Classifier(tmp_path / "m.onnx", engine="onnxruntime")
    assert after.card == before.card
    np.testing.assert_allclose(list(after.score(PIXELS)), list(before.score(PIXELS)), atol=1e-5)


def test_an_embedding_that_mixes_images_is_not_let_through(foreign):
    model = onnx.load(path := foreign(flatten="pool"))
    model.graph.initializer[1].CopyFrom(numpy_helper.from_array(np.zeros((6, 4), np.float32), "dense"))
    model.graph.node.insert(4, helper.make_node("Softmax", ["t3"], ["mixed"], axis=0))  # the answers do not show it
    model.graph.node[5].input[0] = "mixed"
    onnx.save(model, path)
    np.testing.assert_allclose(exported(path).embed(PIXELS), features(path, "mixed"), atol=1e-5)


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        ({}, {"classes": 5}, "gives 4 scores, but there are 5 labels"),
        ({}, {"classes": 3}, "background class"),
        ({}, {"labels": None, "mean": None}, "add --labels FILE --mean R,G,B --std R,G,B"),
        ({}, {"size": (8, 12)}, "only takes 12x8 pixels; --size is width by height, so give --size 12x8"),
        ({}, {"size": (9, 9)}, "only takes 12x8 pixels; leave out --size"),
        ({"shape": ("n", 3, 8, "w"), "flatten": "pool"}, {"size": (8, 12)}, "so give --size 12x8"),
        ({}, {"channels": 1}, "leave out --grey"),
        ({}, {"layout": "nhwc"}, "neither 1 channel nor 3"),
        ({}, {"output": "logits"}, "no output called 'logits', only 'output'"),
        ({}, {"crop_fraction": 87.5}, "--crop-fraction is 87.5"),
        ({"ending": ["Softmax"]}, {"multi_label": True}, "leave out --multi-label"),
        ({"ending": ["Sigmoid", "Log"]}, {}, "rescales its sigmoids"),
        ({"classes": 1, "ending": ["Tanh", "Abs"]}, {"classes": 2}, "a logit or a probability"),
        ({"ending": ["Log"]}, {}, "not a finite number"),
        ({"ending": [("Softmax", {"axis": 0})]}, {}, "not written.*sum to"),
        ({"ending": [("ArgMax", {"axis": 1})]}, {}, "gives no scores"),
        ({"shape": ("n", 4, 8, 12)}, {}, "neither 1 channel nor 3"),
    ],
)
def test_what_cannot_be_served_is_refused_and_loses_nothing(foreign, tmp_path, model, options, words):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "model.onnx").write_text("the old model")
    with pytest.raises(ModelError, match=words):
        exported(foreign(**model), **options)
    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == ["the old model"]


def test_a_second_input_is_refused(foreign):
    model = onnx.load(path := foreign())
    model.graph.input.append(helper.make_tensor_value_info("training", TensorProto.BOOL, []))
    onnx.save(model, path)
    with pytest.raises(ModelError, match=r"2 inputs \('input', 'training'\)"):
        exported(path)
    model.graph.initializer.append(numpy_helper.from_array(np.array(False), "training"))  # now a constant
    onnx.save(model, path)
    assert exported(path).card.resize.shape == (8, 12, 3)
