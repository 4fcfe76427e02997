"""Published architectures, and files that other tools exported."""

import io
import warnings

import numpy as np
import onnx
import pytest
import torch
import torchvision
from onnx_ir import DataType

from convserve import layer_report
from convserve.report import formatting
from convserve.report.profile import profiled_report
from convserve.runtime.session import open_session

pytestmark = pytest.mark.real_data


def torchvision_report(name):
    """Only shapes matter, so the weights are left unset, and the quicker TorchScript exporter will do."""
    with torch.device("meta"):
        network = torchvision.models.get_model(name)
    network, file = network.to_empty(device="cpu").eval(), io.BytesIO()
    for number, weight in enumerate(network.state_dict().values()):
        weight.view(-1)[0] = number  # the exporter merges weights that are equal
    with warnings.catch_warnings(action="ignore"):
        example = (torch.zeros(1, 3, 224, 224),)
        torch.onnx.export(network, example, file, dynamo=False, export_params=False, do_constant_folding=False)
    model = onnx.load_from_string(file.getvalue())
    for weight in model.graph.input[1:]:
        dims = [dim.dim_value for dim in weight.type.tensor_type.shape.dim]
        model.graph.initializer.add(
            name=weight.name, dims=dims, data_type=onnx.TensorProto.FLOAT, data_location=onnx.TensorProto.EXTERNAL
        )
    return network, layer_report(model.SerializeToString())


@pytest.mark.parametrize(
    ("name", "macs", "field_of_last_pool"),
    [
        ("alexnet", 714_188_480, 195),
        ("vgg16", 15_470_264_320, 212),
        ("resnet18", 1_814_073_344, 11),
        ("resnet50", 4_089_184_256, 11),
        ("mobilenet_v2", 300_774_272, None),
        ("efficientnet_b0", 385_814_752, None),
        ("densenet121", 2_834_161_664, 11),
        ("convnext_tiny", 4_455_531_264, None),
    ],
)
def test_torchvision(name, macs, field_of_last_pool):
    network, report = torchvision_report(name)
    assert (report["totals"]["macs"], report["unknown"]) == (macs, [])
    assert report["totals"]["parameters"] == sum(weight.numel() for weight in network.parameters())
    fields = [layer["receptive_field"] for layer in report["layers"] if layer["op"] == "MaxPool"]
    assert fields[-1:] == ([[field_of_last_pool] * 2] if field_of_last_pool else [])
    modules = dict(network.named_modules())
    assert all(isinstance(modules[layer["module"]], torch.nn.Conv2d) for layer in report["layers"] if "groups" in layer)
    assert max(map(len, formatting.table(report, 100))) <= 100


def test_exported_resnet18_shows_both_parameter_counts(resnet18):
    totals = layer_report(resnet18)["totals"]
    assert (totals["source_parameters"], totals["macs"]) == (11_689_512, 1_814_073_344)
    assert totals["parameters"] == 11_689_512 - 4800  # each of 4,800 channels keeps one of batch norm's two


def test_files_from_other_exporters_have_onnxruntimes_shapes(real_data):
    paths = sorted(real_data("onnx").glob("*.onnx"))
    assert len(paths) == 5
    for path in paths:
        report, model = profiled_report(path), onnx.load(path)
        assert report["unknown"] == []
        assert all(layer["receptive_field"] for layer in report["layers"])
        assert all(layer["time_ms"] for layer in report["layers"] if layer["op"] == "Conv")
        outputs = {node.name or node.output[0]: node.output[0] for node in model.graph.node}
        wanted = [outputs[layer["name"]] for layer in report["layers"]]
        model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, wanted[:-1]))
        session = open_session(model.SerializeToString())
        image = next(value for value in model.graph.input if value.name == session.get_inputs()[0].name)
        zeros = np.zeros([1, *report["input_shape"]], DataType(image.type.tensor_type.elem_type).numpy())
        shapes = [list(array.shape[1:]) for array in session.run(wanted, {image.name: zeros})]
        assert [layer["output_shape"] for layer in report["layers"]] == shapes
