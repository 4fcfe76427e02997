"""Settings, preprocessing and the model, shared by every peer. This is the usual Pillow and onnxruntime recipe."""

import io
import os
from collections.abc import Sequence
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # must precede the import

import numpy as np
import onnxruntime as ort
from PIL import Image

MODEL = os.environ["MODEL"]
# A plain export takes normalised floats and gives logits. A convserve file takes pixels and gives probabilities.
PLAIN = os.environ.get("PLAIN", "1") == "1"
PORT = int(os.environ.get("PORT", 8000))
WORKERS = int(os.environ.get("WORKERS", 2))
THREADS = int(os.environ.get("THREADS", 1))
SIZE = int(os.environ.get("SIZE", 224))
SHORT = int(os.environ.get("SHORT", 235))
BATCH = int(os.environ.get("BATCH", 1))
WAIT_MS = int(os.environ.get("WAIT_MS", 5))  # batch window, only used when BATCH > 1
DEVICE = os.environ.get("DEVICE", "cpu")
PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider", "webgpu": "WebGpuExecutionProvider"}

MEAN = np.array([0.485, 0.456, 0.406], np.float32).reshape(3, 1, 1)
STD = np.array([0.229, 0.224, 0.225], np.float32).reshape(3, 1, 1)


class BadImage(ValueError):
    pass


def preprocess(data: bytes) -> np.ndarray:
    """Encoded bytes to float32 [3, SIZE, SIZE], or for a convserve file to uint8 [SIZE, SIZE, 3]."""
    try:
        img = Image.open(io.BytesIO(data)).convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError) as e:
        raise BadImage(f"cannot decode image: {e}") from None
    w, h = img.size
    w, h = (SHORT, int(SHORT * h / w)) if w <= h else (int(SHORT * w / h), SHORT)
    left, top = round((w - SIZE) / 2), round((h - SIZE) / 2)  # as torchvision does
    img = img.resize((w, h), Image.BICUBIC).crop((left, top, left + SIZE, top + SIZE))
    if not PLAIN:
        return np.asarray(img)
    x = np.asarray(img).transpose(2, 0, 1).astype(np.float32, order="C")
    return (x / 255 - MEAN) / STD


def postprocess(p: np.ndarray) -> dict[str, Any]:
    if PLAIN:
        p = np.exp(p - p.max())
        p /= p.sum()
    return {"top5": [{"class": int(i), "score": float(p[i])} for i in np.argsort(-p)[:5]]}


class Model:
    def __init__(self) -> None:
        o = ort.SessionOptions()
        o.intra_op_num_threads, o.inter_op_num_threads = THREADS, 1
        if os.environ.get("SPIN") == "0":  # worth sweeping when THREADS > 1
            o.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if DEVICE == "webgpu":
            import onnxruntime_ep_webgpu

            ort.register_execution_provider_library("webgpu", onnxruntime_ep_webgpu.get_library_path())
            o.add_provider_for_devices([d for d in ort.get_ep_devices() if d.ep_name == PROVIDERS[DEVICE]][:1], {})
        elif DEVICE == "cuda":
            ort.preload_dlls()
        self.session = ort.InferenceSession(MODEL, o, providers=None if DEVICE == "webgpu" else [PROVIDERS[DEVICE]])
        if self.session.get_providers()[0] != PROVIDERS[DEVICE]:
            raise RuntimeError(f"onnxruntime did not take {DEVICE}")
        self.input_name = self.session.get_inputs()[0].name
        self([np.zeros((3, SIZE, SIZE), np.float32) if PLAIN else np.zeros((SIZE, SIZE, 3), np.uint8)])  # warm up

    def __call__(self, xs: Sequence[np.ndarray]) -> list[dict[str, Any]]:
        """Preprocessed images to their top five classes."""
        return [postprocess(r) for r in self.session.run(None, {self.input_name: np.asarray(xs)})[0]]
