"""Every tensor's shape, found one operator at a time, so that a size which cannot work names its layer.

The image is never run through the model. ONNX's shape inference does most of the work; onnxruntime evaluates the
small constants that shapes are computed from, and operators that ONNX has no rule for.
"""

import math
from dataclasses import replace

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx_ir import DataType

from convserve.errors import ModelError, one_line
from convserve.model.card import METADATA_KEY
from convserve.model.subgraphs import subgraph_reads
from convserve.report.costs import ARITHMETIC, WITHDRAWN
from convserve.report.graph import Buffer, Input, Shape, Step, Tensor, sizes
from convserve.report.quantised import CONVERSIONS, float_forms
from convserve.report.windows import windows
from convserve.runtime.session import open_session

MAX_EVALUATED = 4096  # elements; a larger constant is a weight, and no shape depends on its values
MAX_PROBED = 2**23  # elements that may be fed to an operator to see what shape comes out
_FIRST_OPSET_WITH_SHAPES = 6
_NOT_WEIGHTS = (TensorProto.INT64, TensorProto.BOOL, TensorProto.STRING)


class Trace:
    """`steps` are the operators that depend on the pixels, in order; `tensors` has every tensor by name.

    What a model file computes only for its further outputs, such as the distance, is no part of the network. Those
    operators are the `side_steps`.
    """

    def __init__(self, model: onnx.ModelProto, image: Input) -> None:
        self._model = model
        self._names: set[str] = set()
        declared = () if image.resized else (*model.graph.value_info, *model.graph.output)
        self._declared = {value.name: _described(value, open_batch=image.shape[0]) for value in declared}
        self.image = image
        self.steps: list[Step] = []
        self.tensors = {image.name: _owning(image.name, Tensor(image.shape, image.dtype, varies=True))}
        self._walk(model.graph)
        self.outputs = [self._tensor(value.name) for value in model.graph.output]
        self.side_steps: list[Step] = []
        if len(self.outputs) > 1 and any(entry.key == METADATA_KEY for entry in model.metadata_props):
            self._set_aside_further_outputs()
        if image.resized:
            self._check_batch()

    def _set_aside_further_outputs(self) -> None:
        del self.outputs[1:]
        needed = set(self.outputs[0].buffers)
        for step in reversed(self.steps):
            if needed.isdisjoint(tensor.buffers[0] for tensor in step.outputs):
                self.side_steps.append(step)
            else:
                needed.update(tensor.buffers[0] for tensor in step.activations)
        self.steps = [step for step in self.steps if step not in self.side_steps]

    def _walk(self, graph: onnx.GraphProto) -> None:
        self.tensors |= {stored.name: _constant(stored.name, stored) for stored in graph.initializer}
        for node in float_forms(graph.node):
            # What a subgraph reads from outside is an input too.
            reads = [*node.input, *(name for name in subgraph_reads(node) if name in self.tensors)]
            inputs = {position: self._tensor(name) for position, name in enumerate(reads) if name}
            step = Step(node, node.name or next(iter(node.output), node.op_type), inputs)
            try:
                step.outputs = self._outputs(step)
            except (onnx.shape_inference.InferenceError, ValueError, LookupError, TypeError, ArithmeticError) as error:
                raise self._refusal(step, one_line(error).split("] ")[-1]) from None
            self.tensors.update(zip(node.output, step.outputs, strict=False))

    def _outputs(self, step: Step) -> list[Tensor]:
        if step.op in ("Identity", "ai.onnx.ml.ZipMap"):  # that only puts names to the scores
            return [step.inputs[0]]
        if step.node.op_type in CONVERSIONS:
            return _converted(step)
        if step.op == "Constant" and (value := step.setting("value")) is not None:
            return [_constant(step.node.output[0], value)]
        if step.op in ("Shape", "Size") and (shape := step.inputs[0].shape) is not None:
            asked = shape[step.setting("start") : step.setting("end")] if step.op == "Shape" else math.prod(shape)
            return [_constant(step.name, numpy_helper.from_array(np.array(asked, np.int64)))]
        if step.op == "If" and (condition := step.setting("", position=0)) is not None:
            branch = step.setting("then_branch" if np.all(condition) else "else_branch")
            self._walk(branch)
            return [self._tensor(value.name) for value in branch.output]
        outputs = self._infer(step)
        if not step.activations or step.op in ("Shape", "Size"):
            stored = tuple(buffer for tensor in step.inputs.values() if not tensor.varies for buffer in tensor.buffers)
            return [replace(tensor, buffers=stored) for tensor in outputs]
        while step.name in self._names:
            step.name += "'"
        self._names.add(step.name)
        self.steps.append(step)
        return [_owning(step.name, replace(tensor, varies=True, value=None)) for tensor in outputs]

    def _infer(self, step: Step) -> list[Tensor]:
        outputs = [Tensor(None, TensorProto.FLOAT) for _ in step.node.output]
        if not outputs:
            raise ValueError("it has no output")
        if all(tensor.shape is not None for tensor in step.inputs.values()):
            if (shape := _old_operators_shape(step)) is not None:
                return [Tensor(shape, step.inputs[0].dtype)]
            inferred = onnx.shape_inference.infer_shapes(self._alone(step, MAX_EVALUATED), strict_mode=True).graph
            found = {value.name: _described(value) for value in (*inferred.value_info, *inferred.output)}
            outputs = [found.get(name, blank) for name, blank in zip(step.node.output, outputs, strict=True)]
            if outputs[0].shape is not None:
                if sliding := windows(step):  # where ONNX and onnxruntime disagree, the report follows onnxruntime
                    shape = (*outputs[0].dims[:2], *(window.output for window in sliding))
                    outputs = [replace(tensor, shape=shape) for tensor in outputs]
                _check_fit(step, outputs[0])
                if self.image.other_channels:
                    _check_not_broadcast(step, outputs[0])
            if _worth_running(step, outputs[0]):
                outputs = self._run(step) or outputs
        return [
            self._declared.get(name, tensor) if tensor.shape is None else tensor
            for name, tensor in zip(step.node.output, outputs, strict=True)
        ]

    def _run(self, step: Step) -> list[Tensor] | None:
        """The operator's outputs for activations of zeros, or None if onnxruntime cannot give them."""
        model = self._alone(step, MAX_PROBED)
        try:
            fed = {value.name: self.tensors[value.name] for value in model.graph.input}
            zeros = {name: np.zeros(tensor.dims, DataType(tensor.dtype).numpy()) for name, tensor in fed.items()}
            arrays = iter(open_session(model.SerializeToString()).run(None, zeros))
            values = [numpy_helper.from_array(next(arrays) if name else np.zeros(0)) for name in step.node.output]
        except Exception:  # onnxruntime's errors share no base class
            return None
        return [Tensor(tuple(value.dims), value.data_type, value=None if fed else value) for value in values]

    def _alone(self, step: Step, max_elements: int) -> onnx.ModelProto:
        """A model of this one operator, with the values of its constants up to `max_elements`."""
        graph = onnx.GraphProto(name="layer", node=[step.node])
        graph.output.extend(helper.make_empty_tensor_value_info(name) for name in step.node.output if name)
        for name in dict.fromkeys((*step.node.input, *subgraph_reads(step.node))):
            if (tensor := self.tensors.get(name)) is None or not name:
                continue
            if tensor.value is not None and tensor.size <= max_elements:
                graph.initializer.append(tensor.value)
                graph.initializer[-1].name = name
            else:
                graph.input.append(helper.make_tensor_value_info(name, tensor.dtype, tensor.shape))
        # Before IR version 4, constants had to be inputs as well.
        model = helper.make_model(
            graph, opset_imports=self._model.opset_import, ir_version=max(4, self._model.ir_version)
        )
        for opset in model.opset_import:
            if opset.domain in ("", "ai.onnx"):
                opset.version = max(opset.version, _FIRST_OPSET_WITH_SHAPES)
        return model

    def _check_batch(self) -> None:
        """A Reshape to [-1, features] accepts a larger image, but turns it into several."""
        batch = self.image.shape[:1]
        if any(tensor.shape and len(tensor.shape) > 1 and tensor.shape[:1] != batch for tensor in self.outputs):
            for step in reversed(self.steps):
                if step.op == "Reshape" and step.has_shapes and step.inputs[0].dims[:1] == batch:
                    raise self._refusal(step, f"it would split the image into {sizes(step.outputs[0].shape)}")

    def _tensor(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise ModelError(f"the model is broken: the tensor {name!r} is used before anything makes it")
        return self.tensors[name]

    def _refusal(self, step: Step, reason: str) -> ModelError:
        given = " and ".join(sizes(tensor.shape and tensor.shape[1:]) for tensor in step.activations) or "its inputs"
        return ModelError(f"layer {step.name!r} ({step.op}) cannot take {given}: {reason}")


def _old_operators_shape(step: Step) -> Shape | None:
    """The output of an operator, or a form of one, that ONNX's shape inference does not know."""
    if step.op in WITHDRAWN:
        return step.inputs[0].dims
    if step.op == "Crop":
        (*others, height, width), (left, top, right, bottom) = step.inputs[0].dims, step.setting("border")
        if min(size := step.setting("scale", [height - top - bottom, width - left - right])) < 1:
            raise ValueError("its border leaves no pixel")
        return (*others, *size)
    if step.op == "Reshape" and (asked := step.setting("shape")):
        dims = step.inputs[0].dims
        return np.broadcast_to(0, dims).reshape([size or dims[axis] for axis, size in enumerate(asked)]).shape
    return None


def _check_fit(step: Step, output: Tensor) -> None:
    """Refuse what ONNX's shape inference lets through and onnxruntime does not."""
    if step.op == "Conv":
        needed = step.inputs[1].dims[1] * step.setting("group", 1)
        if step.inputs[0].dims[1] != needed:
            raise ValueError(f"its filters need {needed} channels")
    if step.op == "Gemm":
        needed = step.inputs[1].dims[step.setting("transB", 0)]
        if step.inputs[0].dims[1 - step.setting("transA", 0)] != needed:
            raise ValueError(f"its weights need {needed} features")
    if step.op == "Reshape" and output.size != step.inputs[0].size:
        raise ValueError(f"it needs {output.size:,} values, not {step.inputs[0].size:,}")
    for window in windows(step):
        if window.output < 1:
            raise ValueError(f"its kernel spans {window.span} pixels")


def _check_not_broadcast(step: Step, output: Tensor) -> None:
    """Subtracting the means of three channels would quietly turn one channel into three."""
    if step.op in ARITHMETIC and len(step.activations) == 1 and output.size > step.activations[0].size:
        raise ValueError(f"its constants need {sizes(output.dims[1:])}")


def _worth_running(step: Step, inferred: Tensor) -> bool:
    """True for a small constant, and for an operator that only onnxruntime knows."""
    inputs = step.inputs.values()
    if all(tensor.value is not None and tensor.size <= MAX_EVALUATED for tensor in inputs):
        return not any(subgraph_reads(step.node)) and (inferred.shape is None or inferred.size <= MAX_EVALUATED)
    return inferred.shape is None and "." in step.op and sum(tensor.size for tensor in inputs) <= MAX_PROBED


def _converted(step: Step) -> list[Tensor]:
    """The same tensor in another number type, then the scale and zero point that dynamic quantisation adds."""
    source = step.inputs[0]
    if step.node.op_type == "DequantizeLinear":
        dtype = step.inputs[1].dtype if 1 in step.inputs else TensorProto.FLOAT
    else:
        dtype = step.inputs[2].dtype if 2 in step.inputs else step.setting("output_dtype") or TensorProto.UINT8
    if source.varies and step.node.op_type == "QuantizeLinear":
        source.buffers[0].bits = DataType(dtype).bitwidth
    return [replace(source, dtype=dtype, value=None), Tensor((), TensorProto.FLOAT), Tensor((), TensorProto.UINT8)]


def _constant(name: str, stored: onnx.TensorProto) -> Tensor:
    external = stored.data_location == TensorProto.EXTERNAL
    tensor = Tensor(tuple(stored.dims), stored.data_type, value=None if external else stored)
    return tensor if tensor.dtype in _NOT_WEIGHTS else _owning(name, tensor)


def _owning(name: str, tensor: Tensor) -> Tensor:
    """`tensor` with a buffer of its own, which is empty if the shape is unknown."""
    try:
        bits = 0 if tensor.varies and tensor.dtype == TensorProto.STRING else DataType(tensor.dtype).bitwidth
    except (TypeError, ValueError):
        raise ModelError(f"the model is broken: {name!r} does not hold numbers") from None
    return replace(tensor, buffers=(Buffer(name, 0 if tensor.shape is None else tensor.size, bits),))


def _described(value: onnx.ValueInfoProto, open_batch: int | None = None) -> Tensor:
    """The tensor that `value` describes. An open first axis is taken to be `open_batch`."""
    described = value.type.tensor_type
    dims = [dim.dim_value if dim.HasField("dim_value") else None for dim in described.shape.dim]
    if dims and dims[0] is None:
        dims[0] = open_batch
    shape: Shape = tuple(dim for dim in dims if dim is not None)
    known = described.HasField("shape") and len(shape) == len(dims)
    return Tensor(shape if known else None, described.elem_type or TensorProto.FLOAT)
