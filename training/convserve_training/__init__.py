"""Training: from labelled images to a model file. Needs the `train` extra."""

import convserve  # noqa: F401 - turns onnxruntime's telemetry off before anything can import it
