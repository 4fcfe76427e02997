"""The GPU lane on a real GPU provider, which needs no GPU on a software Vulkan driver."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from convserve import Classifier
from convserve.errors import DeviceError
from convserve.runtime.session import open_session
from kit import convserve, serving

pytestmark = [pytest.mark.real_data, pytest.mark.usefixtures("webgpu")]


def test_each_client_gets_the_cpus_answer_and_the_device_shows(real_data):
    files = sorted(real_data("cifar10").glob("test/*/*"))[::250]
    expected = Classifier(device="cpu").predict(files, top_k=1)
    with serving("--device", "webgpu") as server, ThreadPoolExecutor(16) as clients:
        answers = list(clients.map(lambda file: server.post("/predict", file.read_bytes()).json["predictions"], files))
        assert "cifar10 1 (webgpu, onnxruntime, fp32)" in server.process.stdout.readline()
        assert server.get("/models/cifar10").json["device"] == "webgpu"
        assert server.metric("convserve_model_info", device="webgpu") == 1
        assert server.metric("convserve_batch_size_sum") == len(files) > server.metric("convserve_batch_size_count")
    for (best, *_), (on_cpu,) in zip(answers, expected, strict=True):
        assert (best["index"], best["probability"]) == (on_cpu.index, pytest.approx(on_cpu.probability, abs=1e-3))


def test_without_an_adapter_start_up_stops_with_the_cause():
    environment = os.environ | {"VK_ICD_FILENAMES": os.devnull, "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "0"}
    done = convserve("serve", "--device", "webgpu", "--port", 0, env=environment, status=1)
    assert done.stderr.splitlines()[-1].startswith("error: device webgpu was asked for")


def test_a_convolution_is_never_left_to_the_cpu_in_silence():
    graph = helper.make_graph(
        [helper.make_node("ConvInteger", ["image", "filters"], ["sums"], "stem")],
        "integers",
        [helper.make_tensor_value_info("image", TensorProto.UINT8, [1, 3, 8, 8])],
        [helper.make_tensor_value_info("sums", TensorProto.INT32, [1, 2, 6, 6])],
        [numpy_helper.from_array(np.ones((2, 3, 3, 3), np.uint8), "filters")],
    )
    model = onnx.helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    with pytest.raises(DeviceError, match=r"would run layer 'stem' \(ConvInteger\) on the CPU"):
        open_session(model.SerializeToString(), "webgpu")
