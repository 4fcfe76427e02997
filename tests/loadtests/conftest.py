import asyncio
import contextlib
import functools
import selectors
import socket
import tempfile
import threading

import aiohttp
import pytest
import uvloop
from aiohttp import web

from convserve_loadtests.driver import Clock
from convserve_loadtests.load_test import load_test
from convserve_loadtests.settings import LoadSettings
from kit import colour_folders


class Stub:
    """An HTTP server whose answers a test sets."""

    def __init__(self, listener):
        self.listener = listener
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self.answer = None  # async (number of the POST) -> a response, or None for a good one. Number 0 is the try-out.
        self.delay_s = 0  # before each answer. A closed loop needs one, or virtual time would never move.
        self.pages = {}  # path -> a function that gives the response to a GET
        self.posts = []  # (path and query, headers, body)

    async def handle(self, request):
        if request.method == "GET":
            return self.pages[request.path]() if request.path in self.pages else web.Response(status=404)
        self.posts.append((request.path_qs, request.headers, await request.read()))
        response = await self.answer(len(self.posts) - 1) if self.answer else None
        await asyncio.sleep(self.delay_s)
        return web.json_response({"top5": [{"class": 0, "score": 1}]}) if response is None else response

    @contextlib.contextmanager
    def served(self, loop, listener):
        """It answers on `listener` whenever `loop` runs."""
        app = web.Application(client_max_size=2**23)
        app.router.add_route("*", "/{path:.*}", self.handle)
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
        loop.run_until_complete(runner.setup())
        loop.run_until_complete(web.SockSite(runner, listener, backlog=1024).start())
        yield
        loop.run_until_complete(runner.cleanup())


class VirtualTime(selectors.DefaultSelector):
    """Where its event loop would wait for a timer, time jumps there. Work takes no time at all."""

    now = 0.0
    cpu_share = 0.0

    def select(self, timeout=None):
        if not (ready := super().select(0)):
            self.now += timeout
        return ready

    def new_loop(self):
        loop = asyncio.SelectorEventLoop(self)
        loop.time = lambda: self.now
        return loop


@pytest.fixture
def stub():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield Stub(listener)


@pytest.fixture
def live_stub(stub):
    """The stub at its address in real time, for another process to load."""
    with contextlib.closing(asyncio.new_event_loop()) as loop, stub.served(loop, stub.listener):
        thread = threading.Thread(target=loop.run_forever)
        thread.start()
        yield stub
        loop.call_soon_threadsafe(loop.stop)
        thread.join()


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """Class folders red, green and blue, of four images each."""
    return colour_folders(tmp_path_factory.mktemp("images"))


@pytest.fixture
def settings(images):
    return lambda url, **options: LoadSettings.checked(**{"url": url, "images": images, "duration_s": 0.2, **options})


@pytest.fixture
def virtual_time():
    return VirtualTime()


@pytest.fixture
def load(stub, settings, virtual_time, monkeypatch):
    """(url, settings) -> the report of a load test of the stub, over real HTTP and in virtual time."""
    clock = Clock(lambda: virtual_time.now, lambda: virtual_time.now * virtual_time.cpu_share)
    # On a Unix socket, unlike TCP, bytes have arrived once they are sent, so time cannot jump while some are under way.
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.create_server(f"{folder}/stub", family=socket.AF_UNIX) as listener,
        contextlib.closing(virtual_time.new_loop()) as loop,
        stub.served(loop, listener),
    ):
        monkeypatch.setattr(aiohttp, "TCPConnector", functools.partial(aiohttp.UnixConnector, f"{folder}/stub"))
        yield lambda url, **given: loop.run_until_complete(load_test(settings(url, **given), threading.Event(), clock))


@pytest.fixture
def load_in_real_time(settings):
    return lambda url, **given: uvloop.run(load_test(settings(url, **given), threading.Event()))
