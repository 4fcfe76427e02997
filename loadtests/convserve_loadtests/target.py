"""The server under test: where images go, what it says about its model, and how one request ends."""

import asyncio
import contextlib
import errno
import io
import os
import re
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

import aiohttp
from pydantic import BaseModel, ValidationError

from convserve.errors import ConvserveError
from convserve.terminal import printable
from convserve_loadtests.payloads import Classes, Payload
from convserve_loadtests.protocols import top_answer
from convserve_loadtests.request_log import RequestOutcome
from convserve_loadtests.settings import LoadSettings

# What comes before one of these is the server's root, which may lie under a proxy's prefix.
_ROUTE = re.compile(
    r"(/v2)?(/models/(?P<model>[^/]+)(/versions/[^/]+)?)?/(predict(/batch)?|infer)$|/predictions/(?P<served>[^/]+)$"
)
_REFUSALS = (429, 503)
_OUT_OF_SOCKETS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL)
_STREAM_ABOVE_BYTES = 2**20  # aiohttp asks for larger bodies as files, which it writes in pieces


class Reply(NamedTuple):
    outcome: RequestOutcome
    answer: int | None = None  # the top class
    fault: str = ""  # the kind of failure, in a few words
    body: bytes = b""


class ListedModel(Classes):
    name: str


class _Listing(BaseModel):
    default: str | None
    models: list[ListedModel]


class Target:
    def __init__(self, session: aiohttp.ClientSession, settings: LoadSettings) -> None:
        self._session, self._settings = session, settings
        self._answers_readable = False
        self.route = settings.address
        self.model: ListedModel | None = None
        self._known_route = _ROUTE.search(self.route.path)
        self._root = self.route.with_path(self.route.path[: self._known_route.start()] if self._known_route else "")

    @property
    def name(self) -> str:
        """The route, without credentials."""
        return str(self.route.with_user(None))

    async def post(self, payload: Payload, seconds: float) -> Reply:
        """Send one image, once. Every failure of the network or the server is an outcome, never an exception."""
        data = io.BytesIO(payload.body) if len(payload.body) > _STREAM_ABOVE_BYTES else payload.body
        try:
            async with (
                asyncio.timeout(seconds),
                self._session.post(self.route, data=data, headers=payload.headers, allow_redirects=False) as response,
            ):
                body = await response.read()
        except TimeoutError:
            return Reply(RequestOutcome.TIMEOUT, fault="no answer within --timeout")
        except aiohttp.ClientError as error:
            code = getattr(error, "errno", None)
            return Reply(
                RequestOutcome.UNSENT if code in _OUT_OF_SOCKETS else RequestOutcome.ERROR, fault=_describe(error)
            )
        if not 200 <= response.status < 300:
            outcome = RequestOutcome.REFUSED if response.status in _REFUSALS else RequestOutcome.ERROR
            return Reply(outcome, fault=f"HTTP {response.status}", body=body)
        if (answer := top_answer(body)) is None and self._answers_readable:
            return Reply(RequestOutcome.ERROR, fault="no prediction in the answer", body=body)
        return Reply(RequestOutcome.GOOD, answer)

    async def get(self, path: str) -> bytes:
        """A page under the server's root. Empty where there is none, as on servers other than convserve."""
        with contextlib.suppress(TimeoutError, aiohttp.ClientError):
            async with (
                asyncio.timeout(self._settings.timeout_s),
                self._session.get(self._root / path, allow_redirects=False) as response,
            ):
                return await response.read() if response.status == 200 else b""
        return b""

    async def discover(self) -> None:
        """Find the model behind the URL, and the route where the URL is a root."""
        with contextlib.suppress(ValidationError):
            listing = _Listing.model_validate_json(await self.get("models"))
            named = self._known_route and (self._known_route["model"] or self._known_route["served"])
            self.model = next((model for model in listing.models if model.name == (named or listing.default)), None)
        if self.route.path == "/":
            path = "predict"
            if self._settings.protocol == "v2":
                if self.model is None:
                    raise ConvserveError(f"{self.name} names no default model; give the route, /v2/models/NAME/infer")
                path = f"v2/models/{self.model.name}/infer"
            self.route = (self._root / path).with_query(self.route.query)

    async def try_out(self, payloads: Sequence[Payload]) -> None:
        """Fail early on a wrong address or protocol, and learn whether a good answer holds a class that can be read."""
        for payload in payloads[:5]:  # one damaged file is no reason to give up
            reply = await self.post(payload, self._settings.timeout_s)
            if reply.outcome in (RequestOutcome.GOOD, RequestOutcome.REFUSED):
                self._answers_readable = reply.answer is not None
                return
            if reply.outcome is RequestOutcome.TIMEOUT:
                break
        said = f" {printable(reply.body[:200].decode(errors='replace'))}" if reply.body else ""
        raise ConvserveError(
            f"a first request to {self.name} failed ({reply.fault}{said}); "
            "check that the server is up, the URL, --protocol and the images"
        )


@contextlib.asynccontextmanager
async def connect(settings: LoadSettings) -> AsyncIterator[Target]:
    async with aiohttp.ClientSession(
        # The driver limits connections. Idle ones close before uvicorn's 5 s, so that none is reused as it is shut.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),  # a sticky-session cookie would send all the load to one replica
    ) as session:
        session.headers.update(settings.headers)
        target = Target(session, settings)
        await target.discover()
        yield target


def _describe(error: aiohttp.ClientError) -> str:
    """The same words for the same fault, so that faults can be counted by kind."""
    if isinstance(error, OSError) and not isinstance(error, aiohttp.ClientSSLError) and (error.errno or 0) > 0:
        return os.strerror(error.errno or 0)
    return type(error).__name__
