"""The choice of device and engine. Times are made up, and a CPU session stands in for a GPU."""

import json
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from convserve import Classifier
from convserve.errors import DeviceError, ModelError
from convserve.model.card import Optimization
from convserve.runtime import engines, openvino_session, session
from convserve.runtime.agreement import check_agreement
from convserve.runtime.openvino_session import OpenVinoSession
from convserve.runtime.outputs import Outputs
from kit import colour_folders, colour_model, colour_probabilities, convserve, plain, wait_for

RELEASED = Path(__file__).parents[1] / "released"
CASCADE, INT8 = RELEASED / "cascade.onnx", RELEASED / "int8.onnx"


@pytest.fixture
def costs(monkeypatch):
    """Seconds an image, by engine."""
    found = {"onnxruntime": 0.01, "openvino": 0.005}

    def seconds_per_image(sessions, *_):
        return [found["openvino" if isinstance(each, OpenVinoSession) else "onnxruntime"] for each in sessions]

    monkeypatch.setattr(engines, "seconds_per_image", seconds_per_image)
    return found


def spoil(monkeypatch, which):
    """Make OpenVINO swap the classes of the networks for whose graph `which` holds."""

    class Wrong(OpenVinoSession):
        def __init__(self, graph, *arguments):
            super().__init__(graph, *arguments)
            self.shift = int(which(graph))

        def infer(self, *arguments):
            outputs = super().infer(*arguments)
            return outputs._replace(probabilities=np.roll(outputs.probabilities, self.shift, axis=1))

    monkeypatch.setattr(engines, "OpenVinoSession", Wrong)


@pytest.mark.parametrize(
    ("reference_s", "openvino_s", "engine"),
    [(0.01, 0.005, "openvino"), (0.01, 0.0099, "onnxruntime"), (0.0005, 0.0001, "onnxruntime")],
)
def test_auto_takes_openvino_only_where_it_clearly_pays(colours, costs, reference_s, openvino_s, engine):
    costs.update(onnxruntime=reference_s, openvino=openvino_s)
    classifier = Classifier(colours)
    assert (classifier.engine, classifier.notes) == (engine, ())
    assert Classifier(colours, engine="onnxruntime").engine == "onnxruntime"


@pytest.mark.parametrize(("kept", "engine"), [(0.98, "onnxruntime"), (0.99, "openvino")])
def test_auto_keeps_off_an_engine_on_which_optimize_saw_the_file_fall_short(costs, tmp_path, kept, engine):
    record = Classifier(INT8).card.optimization
    trial = record.trials[0].model_copy(update={"name": record.chosen, "engine": "openvino", "kept": kept})
    record = record.model_copy(update={"required": 0.99, "trials": [*record.trials, trial]})
    assert Classifier(colour_model(tmp_path / "m.onnx", optimization=record)).engine == engine


def test_every_thread_gets_its_own_answers_from_openvino(colours):
    classifier, shades = (
        Classifier(colours, engine="openvino"),
        [(level, 100, 250 - level) for level in range(0, 250, 10)],
    )

    def ask(shade):
        return classifier.run(np.full((5, 8, 8, 3), shade, np.uint8), alone=True)

    with ThreadPoolExecutor(6) as threads:
        for shade, rows in zip(shades * 8, threads.map(ask, shades * 8), strict=True):
            np.testing.assert_allclose(rows, [colour_probabilities(shade)] * 5, atol=0.01)
    with pytest.raises(ModelError, match=r"takes uint8 \[8, 8, 3\]"):
        classifier.run(np.zeros((1, 8, 8, 1), np.uint8))


@pytest.mark.parametrize("groups_are_wrong", [False, True])
def test_groups_of_images_run_together_only_if_that_gives_the_same_answers(colours, monkeypatch, groups_are_wrong):
    infer, sizes = openvino_session._infer, []

    def watched(request, *arguments):
        sizes.append(size := request.get_input_tensor().shape[0])
        return Outputs(np.roll(infer(request, *arguments).probabilities, int(groups_are_wrong and size > 1), axis=1))

    monkeypatch.setattr(openvino_session, "_infer", watched)
    shades = [(25 * level, 100, 0) for level in range(10)]
    pixels, openvino = np.array([np.full((8, 8, 3), shade, np.uint8) for shade in shades]), OpenVinoSession(colours, 2)
    openvino.add_all_streams(pixels)
    sizes.clear()
    np.testing.assert_allclose(openvino.run(pixels), list(map(colour_probabilities, shades)), atol=0.01)
    assert sizes == ([1] if groups_are_wrong else [4, 1])


def test_an_idle_session_keeps_one_compiled_copy_and_gets_its_own_again_when_it_runs(colours, monkeypatch):
    compiled, add = [], openvino_session._Streams.add
    monkeypatch.setattr(openvino_session._Streams, "add", lambda *given: compiled.append(add(*given)))
    openvino, red = OpenVinoSession(colours, 2), np.full((1, 8, 8, 3), (200, 0, 0), np.uint8)
    first_copy = weakref.ref(openvino._singles)
    wide = openvino.with_threads(2)
    assert first_copy() is None
    for each in (wide, openvino):
        np.testing.assert_allclose(each.run(red), [colour_probabilities((200, 0, 0))], atol=0.01)
    wait_for(lambda: len(compiled) == 3)
    wide._singles._idle.get()  # as if it were busy for ever
    np.testing.assert_allclose(openvino.run(red), [colour_probabilities((200, 0, 0))], atol=0.01)


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
def test_a_failed_allocation_is_not_blamed_on_the_model(colours, monkeypatch, engine):
    def fail(*_, **__):
        raise RuntimeError("Failed to allocate 4096 bytes of memory")

    classifier = Classifier(colours, engine=engine)
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", fail)
    monkeypatch.setattr(Outputs, "named", fail)
    with pytest.raises(MemoryError):
        classifier.predict(plain("red"))
    monkeypatch.setattr(session, "InferenceSession", fail)
    with pytest.raises(MemoryError):
        Classifier(colours)


def test_a_cascade_on_openvino_sends_each_image_to_the_same_stage(monkeypatch):
    reference = Classifier(CASCADE, engine="onnxruntime")
    height, width, channels = reference.card.resize.shape
    pixels = (
        np.random.default_rng(0).integers(0, 256, (64, 1, 1, channels), np.uint8).repeat(height, 1).repeat(width, 2)
    )
    networks = engines.Networks.of(CASCADE, is_cascade=True)
    first, second = stages = [session.OnnxRuntimeSession(graph) for graph in networks.graphs]
    expected = reference.run(pixels)
    assert all((expected != stage.run(pixels)).any() for stage in (first, second))
    np.testing.assert_allclose(networks.joined(stages).run(pixels), expected, atol=1e-6)
    found = Classifier(CASCADE, engine="openvino").run(pixels)
    assert np.median(np.abs(found - expected).max(axis=1)) < 0.02


@pytest.mark.parametrize("stage", [None, b"first/", b"second/"])
def test_an_engine_that_gives_other_answers_is_never_used(colours, costs, monkeypatch, stage):
    spoil(monkeypatch, lambda graph: stage is None or stage in graph)
    path = CASCADE if stage else colours
    classifier = Classifier(path)
    assert classifier.engine == "onnxruntime"
    assert "differs from onnxruntime's" in classifier.notes[0]
    with pytest.raises(DeviceError, match=r"engine openvino was asked for.*differs from onnxruntime's"):
        Classifier(path, engine="openvino")


def test_wrong_logits_show_behind_a_sure_answer():
    sure, wrong = (np.exp([logits]) / np.exp(logits).sum() for logits in ([20.0, 0, 10], [20.0, 14, 0]))
    check_agreement(Outputs(sure), Outputs(sure))
    with pytest.raises(DeviceError, match="differs"):
        check_agreement(Outputs(wrong), Outputs(sure))


@pytest.mark.parametrize(("bf16", "cost_s", "advised"), [(True, 0.01, True), (False, 0.01, False), (True, 1e-4, False)])
def test_the_extra_is_named_where_it_would_help(colours, costs, monkeypatch, bf16, cost_s, advised):
    monkeypatch.setattr(engines, "has_openvino", lambda: False)
    monkeypatch.setattr(engines, "has_bf16", lambda: bf16)
    costs["onnxruntime"] = cost_s
    assert ["'.[openvino]'" in line for line in Classifier(colours).notes] == [True] * advised


def test_the_commands_take_an_engine(colours, tmp_path):
    data = colour_folders(tmp_path / "data")
    assert json.loads(convserve("eval", colours, data, "--json", "--engine", "openvino").stdout)["top1"] == 1
    assert "red 90." in convserve("predict", colours, data / "red", "--engine", "openvino").stdout
    both = convserve("predict", colours, data, "--engine", "openvino", "--device", "cuda", status=1)
    assert "is for the CPU" in both.stderr
    program = "import sys; sys.modules['openvino'] = None; import convserve.__main__"
    line = [sys.executable, "-c", program, "predict", colours, data, "--engine", "openvino"]
    assert "pip install '.[openvino]'" in subprocess.run(line, capture_output=True, text=True).stderr


@pytest.mark.parametrize(
    ("work", "status"),
    [
        ("import openvino", 70),  # the watch does notice it
        ("import convserve; convserve.Classifier(engine='openvino').predict(sys.stdin.buffer.read())", 0),
        ("import convserve; convserve.Classifier(engine='openvino'); import openvino; openvino.convert_model", 70),
    ],
)
def test_openvinos_telemetry_is_never_loaded(tmp_path, work, status):
    """The watch ends the process before the telemetry package, or any socket, comes into being."""
    program = f"""
import os, sys
sys.addaudithook(lambda event, args: (event.startswith("socket.") or event == "import" and "telemetry" in args[0])
                 and os._exit(70))
{work}
"""
    environment = {name: value for name, value in os.environ.items() if name != "CI"} | {"HOME": str(tmp_path)}
    assert subprocess.run([sys.executable, "-c", program], input=plain("red"), env=environment).returncode == status
    assert not list(tmp_path.iterdir())


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """A machine with one GPU. `gpu["open"]` makes its sessions."""
    state = {"open": session.open_session}
    monkeypatch.setattr(engines, "cuda_gpus", lambda: 1)
    monkeypatch.setattr(engines, "open_session", lambda model, device, gpu=0: state["open"](model))
    return state


def test_auto_takes_a_gpu_that_agrees(colours, gpu):
    classifier = Classifier(colours)
    assert (classifier.device, classifier.notes, classifier.predict(plain("red"))[0].label) == ("cuda", (), "red")
    assert Classifier(CASCADE, "cuda").device == "cuda"


class FailsToRun:
    def get_outputs(self):
        return [onnx.ValueInfoProto(name="probabilities")]

    def io_binding(self):
        raise RuntimeError("no kernel image is available")


@pytest.mark.parametrize("fault", ["differs from onnxruntime's", "no kernel image"])
def test_a_gpu_that_is_wrong_or_cannot_run_takes_no_traffic(colours, gpu, tmp_path, fault):
    wrong = session.open_session(colour_model(tmp_path / "wrong.onnx", logit_scale=-1 / 64))
    gpu["open"] = lambda _: FailsToRun() if "kernel" in fault else wrong
    classifier = Classifier(colours)
    assert (classifier.device, classifier.predict(plain("red"))[0].label) == ("cpu", "red")
    assert classifier.notes[0].startswith("colours.onnx runs on the CPU, because")
    assert fault in classifier.notes[0]
    with pytest.raises(DeviceError, match=fault):
        Classifier(colours, "cuda")


def test_a_gpu_that_blackens_a_cascades_first_stage_is_found_out(gpu):
    def blacken(source):
        model = onnx.load_model_from_string(source) if isinstance(source, bytes) else onnx.load(source)
        for node in model.graph.node:
            if node.op_type == "Slice" and node.input[0] == "image":
                node.input[0] = "black"
                model.graph.node.insert(0, onnx.helper.make_node("Sub", ["image", "image"], ["black"]))
                break
        return session.open_session(model.SerializeToString())

    gpu["open"] = blacken
    with pytest.raises(DeviceError, match="differs"):
        Classifier(CASCADE, "cuda")


def test_auto_keeps_a_file_on_the_device_that_it_was_made_for(gpu, tmp_path):
    assert "optimised for the CPU" in Classifier(INT8).notes[0]
    foreign = onnx.load(INT8)
    card = Classifier(INT8).card
    onnx.helper.set_model_props(
        foreign, {"convserve": card.model_copy(update={"optimization": None}).model_dump_json()}
    )
    onnx.save(foreign, tmp_path / "foreign.onnx")
    classifier = Classifier(tmp_path / "foreign.onnx")
    assert (classifier.device, classifier.precision) == ("cpu", "int8")
    assert "int8 layers in float" in classifier.notes[0]
    record = Optimization(**card.optimization.model_dump() | {"device": "cuda", "chosen": "fp16"})
    classifier = Classifier(colour_model(tmp_path / "m.onnx", optimization=record))
    assert (classifier.device, classifier.precision) == ("cuda", "fp16")


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_the_gpu_libraries_say_nothing_on_stdout(colours, monkeypatch, capfd):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(session, "has_cuda_support", lambda: True)
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: print("Failed to load libcudnn.so.9"))
    with pytest.raises(DeviceError):
        Classifier(colours, "cuda")
    assert capfd.readouterr().out == ""
