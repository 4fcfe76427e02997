"""Run in tritonclient's own environment: HTTP_ADDRESS GRPC_ADDRESS PIXELS.npy FILE... Prints what it got, as JSON."""

import json
import queue
import sys
from pathlib import Path

import numpy as np
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

http_address, grpc_address, pixels_path, *paths = sys.argv[1:]
pixels = np.load(pixels_path)
files = np.array([Path(path).read_bytes() for path in paths], object)
probabilities, facts = {}, {}


def tensor(api, values, datatype, **options):
    made = api.InferInput("image", list(values.shape), datatype)
    made.set_data_from_numpy(values, **options)
    return [made]


for way, api, address in (("http", tritonclient.http, http_address), ("grpc", tritonclient.grpc, grpc_address)):
    client = api.InferenceServerClient(address)
    plain = {"as_json": True} if way == "grpc" else {}
    compressed = {"compression_algorithm": "gzip"}
    if way == "http":
        compressed = {"request_compression_algorithm": "gzip", "response_compression_algorithm": "deflate"}
    results = {
        "pixels": client.infer("cifar10", tensor(api, pixels, "UINT8"), request_id="7", priority=1, timeout=10**7),
        "files": client.infer("cifar10", tensor(api, files, "BYTES"), model_version="1"),
        "compressed": client.infer("cifar10", tensor(api, pixels, "UINT8"), **compressed),
    }
    if way == "http":
        outputs = [api.InferRequestedOutput("probabilities", binary_data=False)]
        results["json"] = client.infer("cifar10", tensor(api, pixels, "UINT8", binary_data=False), outputs=outputs)
    else:
        streamed = queue.Queue()
        client.start_stream(lambda result, error, streamed=streamed: streamed.put(error or result))
        client.async_stream_infer("missing", tensor(api, files, "BYTES"))
        client.async_stream_infer("cifar10", tensor(api, files, "BYTES"))
        assert "no model called" in str(streamed.get(timeout=30))
        results["stream"] = streamed.get(timeout=30)
        client.stop_stream()
    probabilities |= {f"{way} {name}": result.as_numpy("probabilities").tolist() for name, result in results.items()}

    best = client.infer(
        "cifar10", tensor(api, files, "BYTES"), outputs=[api.InferRequestedOutput("probabilities", class_count=2)]
    )
    try:
        refusal = client.infer("cifar10", tensor(api, pixels.astype(np.float32), "FP32"))
    except InferenceServerException as error:
        refusal = error.message()
    outputs = [api.InferRequestedOutput(name) for name in ("embedding", "labels", "decision")]
    yellow = tensor(api, np.full((1, 8, 8, 3), (150, 200, 0), np.uint8), "UINT8")
    tagged = client.infer("tags", yellow, outputs=outputs, parameters={"min_confidence": 0.55})
    config, index = client.get_model_config("cifar10", **plain), client.get_model_repository_index(**plain)
    facts[way] = {
        "health": [
            client.is_server_live(),
            client.is_server_ready(),
            *map(client.is_model_ready, ("cifar10", "missing")),
        ],
        "server": client.get_server_metadata(**plain)["name"],
        "input": client.get_model_metadata("cifar10", **plain)["inputs"][0],
        "config": config.get("config", config),
        "index": index["models"] if way == "grpc" else index,
        "id": results["pixels"].get_response(**plain)["id"],
        "classes": [[text.decode() for text in row] for row in best.as_numpy("probabilities")],
        "refusal": refusal,
        "embedding": tagged.as_numpy("embedding").tolist(),
        "texts": [tagged.as_numpy(name)[0].decode() for name in ("labels", "decision")],
    }
    client.close()

print(json.dumps({"probabilities": probabilities, "facts": facts}))
