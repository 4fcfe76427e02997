"""onnxruntime sessions. This is the only module that imports onnxruntime, after `convserve` turned telemetry off."""

import os
from pathlib import Path
from typing import Literal

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from onnxruntime import InferenceSession as InferenceSession

from convserve.errors import DeviceError, ModelError

Device = Literal["auto", "cpu", "cuda"]
Probabilities = NDArray[np.float32]

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"

# Covers a program that imported onnxruntime before convserve.
onnxruntime.disable_telemetry_events()


def open_session(model: str | os.PathLike[str] | bytes, device: Device = "cpu", threads: int = 1) -> InferenceSession:
    """A session on any ONNX file, or its bytes, that uses `threads` cores for each run.

    `auto` takes CUDA where it works. `cuda` raises DeviceError where onnxruntime would quietly use the CPU.
    """
    if device not in ("auto", "cpu", "cuda"):
        raise DeviceError(f"the device is {device!r}; choose auto, cpu or cuda")
    name = "the model" if isinstance(model, bytes) else os.fspath(model)
    if not isinstance(model, bytes) and not Path(model).is_file():
        raise ModelError(f"{name} is not a file")
    has_cuda = _CUDA in onnxruntime.get_available_providers()
    if device == "cuda" and not has_cuda:
        raise DeviceError(
            "device cuda was asked for, but this onnxruntime has no CUDA support; "
            "replace the onnxruntime package with onnxruntime-gpu, or use --device cpu"
        )
    if device != "cpu" and has_cuda:
        try:
            onnxruntime.preload_dlls()  # finds CUDA and cuDNN that pip installed
            session = _create(model, [_CUDA, _CPU], threads)
            if device_of(session) == "cuda":
                return session
            cause = "onnxruntime could not load its CUDA libraries"
        except Exception as error:  # onnxruntime's errors share no base class
            cause = one_line(error)
        if device == "cuda":
            raise DeviceError(f"device cuda was asked for, but {name} cannot run on it: {cause}")
    try:
        return _create(model, [_CPU], threads)
    except Exception as error:
        if "External data" in str(error):
            raise ModelError(f"{name} keeps its weights in another file; a model must be one whole file") from None
        raise ModelError(f"{name} is not a usable ONNX model: {one_line(error)}") from None


def then_free_scratch_memory() -> onnxruntime.RunOptions:
    """Options for a run after which the CPU arena gives back what it holds; left alone, it keeps its peak."""
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    return options


def device_of(session: InferenceSession) -> Literal["cpu", "cuda"]:
    return "cuda" if session.get_providers()[0] == _CUDA else "cpu"


def one_line(error: Exception) -> str:
    """An onnxruntime error without its code prefix and line breaks."""
    return " ".join(str(error).split()).split(" : ", 3)[-1]


def _create(model: str | os.PathLike[str] | bytes, providers: list[str], threads: int) -> InferenceSession:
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
    return InferenceSession(model, options, providers=providers, enable_fallback=False)
