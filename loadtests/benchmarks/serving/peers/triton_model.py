"""Triton Python backend model (one process per instance), run by the tritonserver in the pytriton wheel."""

import json
import os
import sys
from typing import Any

sys.path[:0] = os.environ["MODEL_PYTHONPATH"].split(":")  # PYTHONPATH has no effect in the stub

import common
import numpy as np
import triton_python_backend_utils as pb


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        self.model = common.Model()

    def execute(self, requests: list[Any]) -> list[Any]:
        responses, good = [None] * len(requests), {}
        for i, request in enumerate(requests):
            try:
                good[i] = common.preprocess(pb.get_input_tensor_by_name(request, "image").as_numpy()[0, 0])
            except common.BadImage as e:
                responses[i] = pb.InferenceResponse(error=pb.TritonError(str(e), pb.TritonError.INVALID_ARG))
        for i, out in zip(good, self.model(list(good.values())) if good else [], strict=True):
            answer = np.array([[json.dumps(out).encode()]], dtype=object)
            responses[i] = pb.InferenceResponse([pb.Tensor("top5", answer)])
        return responses
