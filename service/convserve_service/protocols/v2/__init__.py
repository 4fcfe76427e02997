"""The Open Inference Protocol of KServe and Triton, over REST and gRPC."""
