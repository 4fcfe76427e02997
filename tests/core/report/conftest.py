import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from convserve.report import layer_report
from convserve.runtime.session import open_session


class Graph:
    """An ONNX model, built in place. Each node's output has the node's name; the input is called x."""

    def __init__(self, *shape, batch="N", opset=20):
        self.shape, self.opset = [batch, *shape], opset
        self.nodes, self.stored, self.last = [], [], "x"
        self.random = np.random.default_rng(0)

    def add(self, op, *operands, source=None, name=None, **attributes):
        """Apply `op` to the last output, or `source`. An operand is a name, an array, or a weight's shape (a tuple)."""
        inputs = [source or self.last, *map(self.operand, operands)]
        self.last = name or f"{op}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [self.last], self.last, **attributes))
        return self

    def operand(self, value):
        if isinstance(value, str):
            return value
        array = self.random.normal(0, 0.3, value).astype(np.float32) if isinstance(value, tuple) else np.asarray(value)
        self.stored.append(numpy_helper.from_array(array, f"constant{len(self.stored)}"))
        return self.stored[-1].name

    def model(self, outputs=None):
        image = helper.make_tensor_value_info("x", TensorProto.FLOAT, self.shape)
        results = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs or [self.last]]
        domains = [helper.make_opsetid(domain, 1) for domain in {node.domain for node in self.nodes} if domain]
        return helper.make_model(
            helper.make_graph(self.nodes, "test", [image], results, self.stored),
            opset_imports=[helper.make_opsetid("", self.opset), *domains],
            ir_version=10,
        )

    def save(self, path):
        path.write_bytes(self.model().SerializeToString())
        return path

    def report(self, input_shape=None):
        return layer_report(self.model().SerializeToString(), input_shape)

    def layer(self):
        """The report's last layer."""
        return self.report()["layers"][-1]

    def real_shapes(self):
        """name -> the shape, without the batch, of the tensor that onnxruntime makes."""
        names = [node.name for node in self.nodes]
        session = open_session(self.model(names).SerializeToString())
        arrays = session.run(names, {"x": np.zeros([1, *self.shape[1:]], np.float32)})
        return {name: list(array.shape[1:]) for name, array in zip(names, arrays, strict=True)}


@pytest.fixture(scope="session")
def graph():
    return Graph


@pytest.fixture
def residual():
    """A stem, one residual block, pooling and a classifier, for 3x16x16 images."""
    net = Graph(3, 16, 16).add("Conv", (8, 3, 3, 3), (8,), pads=[1] * 4, name="stem").add("Relu", name="relu")
    net.add("Conv", (8, 8, 3, 3), (8,), pads=[1] * 4, name="inner").add("Sigmoid", name="gate")
    net.add("Add", "relu", name="join").add("MaxPool", kernel_shape=[2, 2], strides=[2, 2], name="pool")
    net.add("GlobalAveragePool", name="mean").add("Flatten", name="flat")
    return net.add("Gemm", (5, 8), (5,), transB=1, name="fc").add("Softmax", name="softmax")
