"""Where a model can run."""

import ctypes
import sys
from typing import Literal

Device = Literal["auto", "cpu", "cuda", "webgpu"]


def gpu_count(device: Device) -> int:
    """For a device that works. WebGPU drives one adapter in a process; CUDA follows CUDA_VISIBLE_DEVICES."""
    if device != "cuda":
        return 1
    driver, count = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"), ctypes.c_int(1)
    driver.cuDeviceGetCount(ctypes.byref(count))
    return count.value
