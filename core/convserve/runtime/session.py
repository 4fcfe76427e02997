"""onnxruntime sessions. This is the only module that imports onnxruntime, after `convserve` turned telemetry off."""

import functools
import os
from pathlib import Path
from typing import Any, get_args

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from onnxruntime import InferenceSession as InferenceSession

from convserve.errors import DeviceError, ModelError, one_line
from convserve.runtime.devices import Device as Device

Probabilities = NDArray[np.float32]
ModelSource = str | os.PathLike[str] | bytes

_CPU, _CUDA, _WEBGPU = "CPUExecutionProvider", "CUDAExecutionProvider", "WebGpuExecutionProvider"
_DEVICES: dict[str, Device] = {_CPU: "cpu", _CUDA: "cuda", _WEBGPU: "webgpu"}

# Covers a program that imported onnxruntime before convserve.
onnxruntime.disable_telemetry_events()


def open_session(model: ModelSource, device: Device = "cpu", threads: int = 1, gpu: int = 0) -> InferenceSession:
    """A session on any ONNX file, or its bytes, that uses `threads` cores for each run.

    `auto` takes CUDA where it works. A GPU that is asked for by name raises DeviceError wherever onnxruntime would
    quietly use the CPU, for the whole model or for its convolutions.
    """
    if device not in get_args(Device):
        raise DeviceError(f"the device is {device!r}; choose one of {', '.join(get_args(Device))}")
    name = "the model" if isinstance(model, bytes) else os.fspath(model)
    if not isinstance(model, bytes) and not Path(model).is_file():
        raise ModelError(f"{name} is not a file")
    cause = None
    if device != "cpu":
        try:
            return _on_gpu(model, "cuda" if device == "auto" else device, gpu)
        except ModuleNotFoundError:
            raise
        except Exception as error:  # onnxruntime's errors share no base class
            cause = one_line(error)
    try:
        session = InferenceSession(model, _options(threads), providers=[_CPU], enable_fallback=False)
    except Exception as error:
        if "External data" in str(error):
            from convserve.model.export_advice import export_advice

            advice = "" if isinstance(model, bytes) else f"; {export_advice(Path(model))}"
            raise ModelError(f"{name} keeps its weights in another file, but must be one whole file{advice}") from None
        raise ModelError(f"{name} is not a usable ONNX model: {one_line(error)}") from None
    if device not in ("auto", "cpu"):  # the file is sound, so the device is to blame
        raise DeviceError(f"device {device} was asked for, but {name} cannot run on it: {cause}")
    return session


def then_free_scratch_memory() -> onnxruntime.RunOptions:
    """Options for a run after which the CPU arena gives back what it holds; left alone, it keeps its peak."""
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    return options


def device_of(session: InferenceSession) -> Device:
    return _DEVICES[session.get_providers()[0]]


def _on_gpu(model: ModelSource, device: Device, gpu: int) -> InferenceSession:
    options, providers = _options(threads=1), None
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if device == "webgpu":
        options.add_provider_for_devices([_webgpu_adapter()], {})
    elif _CUDA in onnxruntime.get_available_providers():
        onnxruntime.preload_dlls()  # finds CUDA and cuDNN that pip installed
        providers = [(_CUDA, {"device_id": gpu}), _CPU]
    else:
        raise DeviceError("this onnxruntime has no CUDA support; replace it with onnxruntime-gpu (`make gpu`)")
    session = InferenceSession(model, options, providers=providers, enable_fallback=False)
    if device_of(session) != device:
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
    options.log_severity_level = 4  # its errors reach us as exceptions
    return options
