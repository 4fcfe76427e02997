"""An ONNX classifier that another tool wrote becomes a model file. None of this needs PyTorch."""
