"""Where a model can run, and what runs it."""

import ctypes
import sys
from typing import Literal

Device = Literal["auto", "cpu", "cuda", "webgpu"]
Engine = Literal["auto", "onnxruntime", "openvino"]


def cuda_gpus() -> int:
    """How many NVIDIA GPUs the driver shows this process, whether or not onnxruntime can use them."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int(0)
    driver.cuInit(0)
    driver.cuDeviceGetCount(ctypes.byref(count))
    return count.value
