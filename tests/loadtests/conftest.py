import asyncio
import gc
import socket
import threading

import pytest
import uvloop
from aiohttp import web

from convserve_loadtests.load_test import load_test
from convserve_loadtests.settings import LoadSettings
from kit import colour_folders


class Stub:
    """A real HTTP server, on a thread of its own, whose answers a test sets."""

    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}"
        self.answer = None  # async (number of the POST) -> a response, or None for a good one. Number 0 is the try-out.
        self.pages = {}  # path -> a function that gives the response to a GET
        self.posts = []  # (path and query, headers, body)

    async def handle(self, request):
        if request.method == "GET":
            return self.pages[request.path]() if request.path in self.pages else web.Response(status=404)
        self.posts.append((request.path_qs, request.headers, await request.read()))
        response = await self.answer(len(self.posts) - 1) if self.answer else None
        return web.json_response({"top5": [{"class": 0, "score": 1}]}) if response is None else response


@pytest.fixture
def stub():
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        stub, loop = Stub(listener.getsockname()[1]), asyncio.new_event_loop()
        app = web.Application(client_max_size=2**23)
        app.router.add_route("*", "/{path:.*}", stub.handle)
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
        loop.run_until_complete(runner.setup())
        loop.run_until_complete(web.SockSite(runner, listener, backlog=1024).start())
        thread = threading.Thread(target=loop.run_forever)
        thread.start()
        yield stub
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    """Class folders red, green and blue, of four images each."""
    return colour_folders(tmp_path_factory.mktemp("pictures"))


@pytest.fixture
def load(pictures):
    """(url, settings) -> the report of a short load test, run in this process."""

    def run(url, **options):
        settings = LoadSettings.checked(**{"url": url, "images": pictures, "duration_s": 0.2, **options})
        return uvloop.run(load_test(settings, threading.Event()))

    gc.disable()  # with PyTorch in this process, one collection takes as long as a whole run
    yield run
    gc.enable()
