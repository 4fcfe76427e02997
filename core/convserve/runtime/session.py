"""onnxruntime sessions. This is the only module that imports onnxruntime, after `convserve` turned telemetry off."""

import contextlib
import functools
import io
import os
import re
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from onnxruntime import InferenceSession as InferenceSession

from convserve.errors import DeviceError, ModelError, NotAModelFileError, one_line
from convserve.model.card import INPUT_NAME
from convserve.runtime.devices import Device
from convserve.runtime.outputs import WANTS
from convserve.runtime.outputs import Outputs as Outputs
from convserve.runtime.outputs import Probabilities as Probabilities
from convserve.runtime.outputs import Want as Want

ModelSource = str | os.PathLike[str] | bytes

_CPU, _CUDA, _WEBGPU = "CPUExecutionProvider", "CUDAExecutionProvider", "WebGpuExecutionProvider"
_OUT_OF_MEMORY = re.compile("bad_alloc|bad allocation|failed to allocate", re.IGNORECASE)
_INTEGER_OPERATORS = {"QuantizeLinear", "DynamicQuantizeLinear", "QLinearConv", "QLinearMatMul"}

# Covers a program that imported onnxruntime before convserve.
onnxruntime.disable_telemetry_events()


class Session(Protocol):
    """A model on some engine and device. It may be shared by threads."""

    precision: str  # of most of its arithmetic: fp32, bf16, fp16 or int8
    group: int = 1  # a batch is cheapest if its size is a multiple of this

    def infer(self, pixels: NDArray[np.uint8], want: Want = Want.ANSWER) -> Outputs:
        """uint8 [N, H, W, C] to the wanted outputs that the model has. Raises ModelError."""

    def run(self, pixels: NDArray[np.uint8]) -> Probabilities:
        """Only the graph's first output."""
        return self.infer(pixels).probabilities


class OnnxRuntimeSession(Session):
    """The reference: onnxruntime on the CPU, using `threads` cores for each run."""

    def __init__(self, model: ModelSource, threads: int = 1) -> None:
        self._session = open_session(model, threads=threads)
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map
        self._fetches = fetches(self._session)
        parts = self._session.get_provider_graph_assignment_info()
        operators = {node.op_type for part in parts for node in part.get_nodes()}
        self.precision = "int8" if operators & _INTEGER_OPERATORS else "fp32"

    def infer(self, pixels: NDArray[np.uint8], want: Want = Want.ANSWER, free_scratch_memory: bool = False) -> Outputs:
        """Left alone, the arena that holds activations keeps its peak."""
        options = None
        if free_scratch_memory:
            options = onnxruntime.RunOptions()
            options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        names = self._fetches[want]
        try:
            values = self._session.run(names, {INPUT_NAME: pixels}, options)
        except Exception as error:  # onnxruntime's errors share no base class
            raise_if_out_of_memory(error)
            raise ModelError(one_line(error)) from None
        return Outputs.named(names[1:], values)


def fetches(session: InferenceSession) -> dict[Want, list[str]]:
    """The names of the outputs to ask for: the graph's first, and then the optional ones."""
    first, *others = (output.name for output in session.get_outputs())
    return {want: [first, *want.extras(others)] for want in WANTS}


def open_session(model: ModelSource, device: Device = "cpu", threads: int = 1, gpu: int = 0) -> InferenceSession:
    """A session on any ONNX file, or its bytes, that uses `threads` cores for each run.

    A GPU raises DeviceError wherever onnxruntime would quietly use the CPU, for the model or for its convolutions.
    """
    name = "the model" if isinstance(model, bytes) else os.fspath(model)
    if not isinstance(model, bytes) and not Path(model).is_file():
        raise ModelError(f"{name} is not a file")
    try:
        if device == "cpu":
            return InferenceSession(model, _options(threads), providers=[_CPU], enable_fallback=False)
        with contextlib.redirect_stdout(io.StringIO()):  # its remarks on GPU libraries would end up in JSON and CSV
            return _on_gpu(model, device, gpu)
    except ModuleNotFoundError:
        raise
    except Exception as error:  # onnxruntime's errors share no base class
        if device != "cpu":
            raise DeviceError(one_line(error)) from None
        raise_if_out_of_memory(error)
        if "External data" in str(error):
            raise NotAModelFileError(f"{name} keeps its weights in another file, but must be one whole file") from None
        raise ModelError(f"{name} is not a usable ONNX model: {one_line(error)}") from None


def raise_if_out_of_memory(error: Exception) -> None:
    """Both engines report a failed allocation as any other fault, but it is no fault of the model or the image."""
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
        raise MemoryError(one_line(error)) from None


def has_cuda_support() -> bool:
    return _CUDA in onnxruntime.get_available_providers()


def _on_gpu(model: ModelSource, device: Device, gpu: int) -> InferenceSession:
    options, providers = _options(threads=1), None
    if device == "webgpu":
        options.add_provider_for_devices([_webgpu_adapter()], {})
    elif has_cuda_support():
        onnxruntime.preload_dlls()  # finds CUDA and cuDNN that pip installed
        providers = [(_CUDA, {"device_id": gpu}), _CPU]
    else:
        raise DeviceError("this onnxruntime has no CUDA support; replace it with onnxruntime-gpu (`make gpu`)")
    session = InferenceSession(model, options, providers=providers, enable_fallback=False)
    if session.get_providers()[0] == _CPU:
        raise DeviceError("onnxruntime could not load the device's libraries")
    # Shape arithmetic belongs on the CPU; the real work does not.
    on_cpu = [part for part in session.get_provider_graph_assignment_info() if part.ep_name == _CPU]
    for node in (node for part in on_cpu for node in part.get_nodes()):
        if any(heavy in node.op_type for heavy in ("Conv", "Gemm", "MatMul")):
            raise DeviceError(f"onnxruntime would run layer {node.name!r} ({node.op_type}) on the CPU")
    return session


def _webgpu_adapter() -> Any:
    if not (found := [each for each in _devices_with_webgpu() if each.ep_name == _WEBGPU]):
        raise DeviceError("WebGPU finds no adapter; it needs a GPU with its driver, and on Linux the Vulkan loader")
    return found[0]


@functools.cache
def _devices_with_webgpu() -> list[Any]:
    import onnxruntime_ep_webgpu

    onnxruntime.register_execution_provider_library("webgpu", onnxruntime_ep_webgpu.get_library_path())
    return list(onnxruntime.get_ep_devices())


def _options(threads: int) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    # Always set: left alone, onnxruntime counts and pins the host's cores, whatever the container allows.
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    # Helper threads spin between the layers of a run, but not between runs, when the cores are decoding.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # A model file must not pull in other files, so external weights are looked for where none can be.
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", os.devnull)
    # Weights stay out of the arena, which could otherwise never shrink.
    options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    options.log_severity_level = 4  # its errors reach us as exceptions
    return options
