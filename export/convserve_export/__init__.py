"""Export: from PyTorch to one checked model file."""

import convserve  # noqa: F401 - turns onnxruntime's telemetry off before anything can import it
