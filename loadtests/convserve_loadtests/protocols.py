"""How one image goes into a request, and how the top class comes out of a response."""

import base64
import hashlib
from typing import Literal

import orjson

Protocol = Literal["raw", "multipart", "json", "v2"]
BINARY = "application/octet-stream"


def encode(protocol: Protocol, image_bytes: bytes) -> tuple[bytes, dict[str, str]]:
    """The body and headers of a POST. The form field, the JSON key and the v2 input are all called `image`."""
    match protocol:
        case "raw":
            return image_bytes, {"Content-Type": BINARY}
        case "multipart":
            boundary = hashlib.sha256(image_bytes).hexdigest()[:32]  # no file holds its own hash
            head = (
                f'--{boundary}\r\nContent-Disposition: form-data; name="image"; filename="image"\r\n'
                f"Content-Type: {BINARY}\r\n\r\n"
            )
            body = head.encode() + image_bytes + f"\r\n--{boundary}--\r\n".encode()
            return body, {"Content-Type": f"multipart/form-data; boundary={boundary}"}
        case "json":
            return orjson.dumps({"image": base64.b64encode(image_bytes).decode()}), {"Content-Type": "application/json"}
        case "v2":
            tensor = len(image_bytes).to_bytes(4, "little") + image_bytes
            size = {"binary_data_size": len(tensor)}
            header = orjson.dumps(
                {"inputs": [{"name": "image", "datatype": "BYTES", "shape": [1, 1], "parameters": size}]}
            )
            return header + tensor, {"Content-Type": BINARY, "Inference-Header-Content-Length": str(len(header))}


def top_answer(response_body: bytes | str) -> int | None:
    """The index of the top class, or None if the body is in none of the forms below."""
    try:
        answer = orjson.loads(response_body)
    except orjson.JSONDecodeError:
        return None
    match answer:
        case {"predictions": [{"index": int(index)}, *_]} | {"top5": [{"class": int(index)}, *_]}:
            return index
        case {"outputs": [{"datatype": "BYTES", "data": [str(wrapped), *_]}, *_]}:
            return top_answer(wrapped)
        case {"outputs": [{"data": [_, *_] as scores}, *_]} if set(map(type, scores)) <= {int, float}:
            return int(scores.index(max(scores)))
    return None
