"""Settings, preprocessing and the model, shared by every peer. This is the usual Pillow recipe."""

import io
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

# All three libraries send telemetry unless this comes before their import.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino.tools.ovc"] = sys.modules["openvino_telemetry"] = None

import numpy as np
from PIL import Image

MODEL = os.environ["MODEL"]  # it takes normalised floats, and gives logits
ENGINE = os.environ.get("ENGINE", "onnxruntime")
PORT = int(os.environ.get("PORT", 8000))
WORKERS = int(os.environ.get("WORKERS", 2))
THREADS = int(os.environ.get("THREADS", 1))
SIZE = int(os.environ.get("SIZE", 224))
SHORT = int(os.environ.get("SHORT", 235))
BATCH = int(os.environ.get("BATCH", 1))
WAIT_MS = int(os.environ.get("WAIT_MS", 5))  # batch window, only used when BATCH > 1
DEVICE = os.environ.get("DEVICE", "cpu")
PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider", "webgpu": "WebGpuExecutionProvider"}

MEAN = np.array(os.environ.get("MEAN", "0.485,0.456,0.406").split(","), np.float32).reshape(3, 1, 1)
STD = np.array(os.environ.get("STD", "0.229,0.224,0.225").split(","), np.float32).reshape(3, 1, 1)

Run = Callable[[np.ndarray], np.ndarray]


class BadImage(ValueError):
    pass


def preprocess(data: bytes) -> np.ndarray:
    """Encoded bytes to float32 [3, SIZE, SIZE]."""
    try:
        img = Image.open(io.BytesIO(data)).convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError) as e:
        raise BadImage(f"cannot decode image: {e}") from None
    w, h = img.size
    w, h = (SHORT, int(SHORT * h / w)) if w <= h else (int(SHORT * w / h), SHORT)
    left, top = round((w - SIZE) / 2), round((h - SIZE) / 2)  # as torchvision does
    img = img.resize((w, h), Image.BICUBIC).crop((left, top, left + SIZE, top + SIZE))
    x = np.asarray(img).transpose(2, 0, 1).astype(np.float32, order="C")
    return (x / 255 - MEAN) / STD


def postprocess(logits: np.ndarray) -> dict[str, Any]:
    p = np.exp(logits - logits.max())
    p /= p.sum()
    return {"top5": [{"class": int(i), "score": float(p[i])} for i in np.argsort(-p)[:5]]}


def on_onnxruntime() -> Run:
    import onnxruntime as ort  # a peer's memory and start-up time include only the engine that it uses

    o = ort.SessionOptions()
    o.intra_op_num_threads, o.inter_op_num_threads = THREADS, 1
    if BATCH == 1:
        o.add_free_dimension_override_by_name("N", 1)
    if DEVICE == "webgpu":
        import onnxruntime_ep_webgpu

        ort.register_execution_provider_library("webgpu", onnxruntime_ep_webgpu.get_library_path())
        o.add_provider_for_devices([d for d in ort.get_ep_devices() if d.ep_name == PROVIDERS[DEVICE]][:1], {})
    elif DEVICE == "cuda":
        ort.preload_dlls()
    session = ort.InferenceSession(MODEL, o, providers=None if DEVICE == "webgpu" else [PROVIDERS[DEVICE]])
    if session.get_providers()[0] != PROVIDERS[DEVICE]:
        raise RuntimeError(f"onnxruntime did not take {DEVICE}")
    return lambda batch: session.run(None, {"input": batch})[0]


def on_openvino() -> Run:
    """At its default precision, which is bf16 where the CPU has it. Fixed shapes are faster than an open batch."""
    import openvino

    core = openvino.Core()

    def compiled(batch_size: int) -> Any:
        model = core.read_model(MODEL)
        model.reshape([batch_size, 3, SIZE, SIZE])
        return core.compile_model(model, "CPU", {"INFERENCE_NUM_THREADS": THREADS, "ENABLE_CPU_PINNING": False})

    full = compiled(BATCH)
    partial = compiled(-1) if BATCH > 1 else full
    return lambda batch: (full if len(batch) == BATCH else partial)(batch)[0]


class Model:
    def __init__(self) -> None:
        self.run = {"onnxruntime": on_onnxruntime, "openvino": on_openvino}[ENGINE]()
        self.run(np.zeros((BATCH, 3, SIZE, SIZE), np.float32))  # warm up

    def __call__(self, xs: Sequence[np.ndarray]) -> list[dict[str, Any]]:
        """Preprocessed images to their top five classes."""
        return [postprocess(logits) for logits in self.run(np.asarray(xs))]
