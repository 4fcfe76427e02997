"""The measurements that are taken of a running server."""

import json
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from benchmarks.serving.servers import Running
from convserve_loadtests.protocols import encode, top_answer

SCRIPT = Path(__file__).with_name("post.lua")

Request = tuple[bytes, dict[str, str]]  # body and headers


class ClosedLoop(NamedTuple):
    good_per_s: float
    median_ms: float
    errors: int


def closed_loop(server: Running, images: Sequence[bytes], connections: int, seconds: int) -> ClosedLoop:
    return closed_loop_of(server.url, [encode(server.protocol, image) for image in images], connections, seconds)


def closed_loop_of(url: str, bodies: Sequence[Request], connections: int, seconds: int) -> ClosedLoop:
    """wrk, as a Python client on the same cores would cap the fastest servers. Only 2xx answers count."""
    address = urlsplit(url)
    with tempfile.NamedTemporaryFile() as requests:
        for body, given in bodies:
            headers = given | {"Host": address.netloc, "Content-Length": str(len(body))}
            lines = [f"POST {address.path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items()), "", ""]
            request = "\r\n".join(lines).encode() + body
            requests.write(b"%d\n%s" % (len(request), request))
        requests.flush()
        options = ["-t1", f"-c{connections}", f"-d{seconds}s", "--timeout", "30s", "-s", str(SCRIPT)]
        output = subprocess.check_output(["wrk", *options, url, "--", requests.name], timeout=seconds + 60)
    result = json.loads(output.splitlines()[-1])
    good = result["answers"] - result["bad_statuses"]
    return ClosedLoop(good / result["seconds"], result["median_ms"], result["bad_statuses"] + result["socket_errors"])


def top_answers(server: Running, images: Sequence[bytes], connections: int) -> list[int | None]:
    with ThreadPoolExecutor(connections) as clients:
        return [top_answer(answer) for answer in clients.map(server.ask, images)]
