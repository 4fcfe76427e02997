"""Run in kserve's own environment, with the arguments and the output of use_tritonclient.py."""

import asyncio
import json
import sys
from pathlib import Path

import numpy as np
from kserve import InferenceGRPCClient, InferenceRESTClient, InferInput, InferRequest, RESTConfig

http_address, grpc_address, pixels_path, *paths = sys.argv[1:]
pixels = np.load(pixels_path)
files = np.array([Path(path).read_bytes() for path in paths], object)


def request(values, datatype, binary):
    tensor = InferInput("image", list(values.shape), datatype)
    tensor.set_data_from_numpy(values, binary_data=binary)
    return InferRequest("cifar10", [tensor])


async def main():
    url, rest, rpc = (
        f"http://{http_address}",
        InferenceRESTClient(RESTConfig(protocol="v2")),
        InferenceGRPCClient(grpc_address),
    )
    forms = {"json": (pixels, "UINT8", False), "pixels": (pixels, "UINT8", True), "files": (files, "BYTES", True)}
    answers = {f"http {name}": await rest.infer(url, request(*form), "cifar10") for name, form in forms.items()}
    answers |= {f"grpc {name}": await rpc.infer(request(*form)) for name, form in forms.items()}
    health = [
        await rest.is_server_live(url),
        await rest.is_server_ready(url),
        await rest.is_model_ready(url, "cifar10"),
    ]
    health += [await rpc.is_server_live(), await rpc.is_server_ready(), await rpc.is_model_ready("cifar10")]
    await rest.close()
    await rpc.close()
    probabilities = {name: answer.outputs[0].as_numpy().tolist() for name, answer in answers.items()}
    print(json.dumps({"probabilities": probabilities, "facts": health}))


asyncio.run(main())
