"""The worst clients that we know of, all at once. Run as `chaos.py PORT GRPC_ADDRESS FOLDER SECONDS`.

The server has the models `heavy`, `light` and `wide`, and FOLDER has the bodies. It prints how the requests ended.
"""

import asyncio
import collections
import contextlib
import json
import random
import sys
from pathlib import Path

import grpc

INFER = "/inference.GRPCInferenceService/ModelInfer"
FORM = b"Content-Type: multipart/form-data; boundary=edge\r\n"
GET = b"GET /healthz HTTP/1.1\r\n\r\n"


def head(path, length, more=b""):
    return b"POST %s HTTP/1.1\r\n%sContent-Length: %d\r\n\r\n" % (path.encode(), more, length)


class Chaos:
    """Each public method is one round of a client, and gives its outcome."""

    def __init__(self, port, grpc_address, folder):
        self._port, self._grpc_address = port, grpc_address
        self._bodies = {path.name: path.read_bytes() for path in folder.iterdir()}
        self._zeros = memoryview(bytes(8_000_000))

    @contextlib.asynccontextmanager
    async def _connection(self):
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
        try:
            yield reader, writer
        finally:
            writer.transport.abort()

    async def _post(self, path, body, more=b"", patience_s=20, length=None):
        async with asyncio.timeout(patience_s), self._connection() as (reader, writer):
            writer.write(head(path, length or len(body), more + b"Connection: close\r\n"))
            for start in range(0, len(body), 500_000):
                writer.write(body[start : start + 500_000])
                await writer.drain()
            status = (await reader.readline())[9:12].decode()
            while await reader.read(1 << 20):
                pass
            return status

    async def impatient(self):
        return await self._post("/models/heavy/predict", self._bodies["web"], patience_s=2)

    async def large_images(self):
        return await self._post("/models/light/predict/batch", self._bodies[random.choice(["pngs", "webps"])], FORM)

    async def image_over_the_budget(self):
        return await self._post("/models/light/predict", self._bodies["vast"])

    async def base64(self):
        return await self._post("/models/light/predict", self._bodies["json"])

    async def stalled_upload(self):
        return await self._post("/models/light/predict", self._zeros[:-1000], length=len(self._zeros))

    async def refused_early(self):
        return await self._post("/models/missing/predict", self._zeros[:6_000_000])

    async def long_answer(self):
        return await self._post("/models/wide/predict/batch?top_k=21000", self._bodies["few thumbnails"], FORM)

    async def unread_answer(self):
        body = self._bodies[random.choice(["thumbnails", "few thumbnails"])]
        async with self._connection() as (_, writer):
            writer.write(head("/models/wide/predict/batch?top_k=21000", len(body), FORM) + body)
            await asyncio.sleep(10)

    async def pipelining(self):
        async with asyncio.timeout(10), self._connection() as (_, writer):
            while True:
                writer.write(b"GET /openapi.json HTTP/1.1\r\n\r\n" + GET * 5000)
                await writer.drain()

    async def idle_connections(self):
        async with contextlib.AsyncExitStack() as connections:
            for _ in range(2020):  # more than two processes have files for
                await connections.enter_async_context(self._connection())
            await asyncio.sleep(8)

    async def grpc_calls(self):
        async with grpc.aio.insecure_channel(self._grpc_address) as channel:
            calls = [channel.unary_unary(INFER)(self._bodies["grpc"]) for _ in range(50)]
            calls += [channel.unary_unary(INFER)(bytes(40_000_000))]
            calls += [channel.unary_unary(INFER)(self._bodies["grpc"], compression=grpc.Compression.Gzip)]
            return ", ".join(sorted({(await call.code()).name for call in calls}))

    async def idle_grpc_streams(self):
        async with grpc.aio.insecure_channel(self._grpc_address) as channel:
            streams = [channel.stream_stream(INFER.replace("ModelInfer", "ModelStreamInfer"))() for _ in range(14)]
            for stream in streams:
                with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError):
                    await stream.write(self._bodies["grpc"])
                    await stream.read()
            await asyncio.sleep(10)


# How many there are of each, and how often each begins a round.
CLIENTS = {
    Chaos.impatient: (300, 1),
    Chaos.large_images: (2, 5),
    Chaos.image_over_the_budget: (1, 2),
    Chaos.base64: (2, 2),
    Chaos.stalled_upload: (33, 6),
    Chaos.refused_early: (1, 1),
    Chaos.long_answer: (1, 5),
    Chaos.unread_answer: (3, 1),
    Chaos.pipelining: (2, 1),
    Chaos.idle_connections: (1, 15),
    Chaos.grpc_calls: (1, 8),
    Chaos.idle_grpc_streams: (1, 1),
}


async def main(port, grpc_address, folder, seconds):
    chaos, outcomes = Chaos(int(port), grpc_address, Path(folder)), collections.defaultdict(collections.Counter)

    async def repeat(client, period_s):
        await asyncio.sleep(random.random())
        while True:
            pause = asyncio.create_task(asyncio.sleep(period_s))
            try:
                outcome = await client(chaos)
            except OSError as error:  # time-outs too
                outcome = type(error).__name__
            outcomes[client.__name__][outcome or "done"] += 1
            await pause

    rounds = [repeat(client, period_s) for client, (count, period_s) in CLIENTS.items() for _ in range(count)]
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(asyncio.gather(*rounds), float(seconds))
    print(json.dumps(outcomes))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
