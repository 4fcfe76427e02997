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


def request(values, datatype, binary, model="cifar10", **options):
    tensor = InferInput("image", list(values.shape), datatype)
    tensor.set_data_from_numpy(values, binary_data=binary)
    return InferRequest(model, [tensor], **options)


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
    yellow = np.full((1, 8, 8, 3), (150, 200, 0), np.uint8), "UINT8", True, "tags"
    cut = {"min_confidence": "0.55"}
    tagged = [
        await rest.infer(url, request(*yellow, parameters=cut), "tags"),
        await rpc.infer(request(*yellow, parameters=cut)),
    ]
    texts = [[answer.get_output_by_name(name).as_numpy()[0] for name in ("labels", "decision")] for answer in tagged]
    await rest.close()
    await rpc.close()
    probabilities = {name: answer.outputs[0].as_numpy().tolist() for name, answer in answers.items()}
    print(
        json.dumps({"probabilities": probabilities, "facts": {"health": health, "texts": texts}}, default=bytes.decode)
    )


asyncio.run(main())
