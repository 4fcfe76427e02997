"""The limits on what clients may hold while the server waits for them: time, memory and connections.

One sweep looks at every client four times a second. So a request sets no timer, and a pause of the server's own,
which pauses the sweeps too, is never held against a client.
"""

import asyncio
import enum
import logging
import math
import time
from abc import ABC, abstractmethod

from convserve.errors import ConvserveError
from convserve_service.errors import RequestError
from convserve_service.scheduling.memory_budget import MemoryBudget
from convserve_service.settings import Settings

SWEEP_S = 0.25
STALL_S = 1.0
KEEP_ALIVE_S = 75  # longer than proxies keep an idle connection, so they never reuse one that we are closing
WARN_EVERY_S = 60
LONGEST_PIECE_S = 0.1

logger = logging.getLogger("convserve")


class Wait(enum.Enum):
    """What the server is waiting for a client to do."""

    REQUEST = enum.auto()  # begin another request
    CALL = enum.auto()  # the same in gRPC, whose clients keep connections and streams for as long as they live
    HEADERS = enum.auto()
    BODY = enum.auto()
    READ = enum.auto()  # take its answer
    CLOSE = enum.auto()


class Client(ABC):
    """A connection, or one call within a gRPC connection."""

    places = 1  # of the limit on connections
    turns = 0  # changes whenever a request begins or ends, which starts the client's time afresh
    moved = 0  # bytes that it has sent or taken

    # The sweep's notes. The last two count sweeps.
    seen: tuple[int, Wait | None] = (0, None)
    seen_moved = waited = stalled = 0

    @abstractmethod
    def wait(self) -> Wait | None:
        """None while it is the server's turn."""

    @abstractmethod
    def held(self) -> int:
        """Bytes of the upload budget that ending it would free."""

    @abstractmethod
    def end(self, reason: ConvserveError | None) -> None:
        """With a reason, the client is told if it can be. With none, its place is free at once."""


class Clients:
    """Those of one process, which has `places` for connections."""

    def __init__(self, settings: Settings, budget: MemoryBudget, places: int) -> None:
        self.budget, self._places = budget, places
        self._all: dict[Client, None] = {}  # oldest first
        self.taken = 0  # places
        self.saturated = False  # so many await answers that more work would leave no place for a probe
        self._body_timeout_s = body_s = settings.body_timeout_s
        self._limits = {
            Wait.REQUEST: (KEEP_ALIVE_S, ""),
            Wait.CALL: (math.inf, ""),
            Wait.HEADERS: (settings.header_timeout_s, "the headers did not arrive within {:g} s (--header-timeout-s)"),
            Wait.BODY: (body_s, "the body did not arrive within {:g} s (--body-timeout-s)"),
            Wait.READ: (body_s, "the answer was not read within {:g} s (--body-timeout-s)"),
            Wait.CLOSE: (body_s, ""),
        }
        self._refusals, self._sweeps_to_warning = budget.refusals, 0.0
        self._next_piece_at = 0.0

    def add(self, client: Client) -> None:
        if self.taken + client.places > self._places:
            self._make_room()
        self._all[client] = None
        self.taken += client.places

    def remove(self, client: Client) -> None:
        if client in self._all:
            del self._all[client]
            self.taken -= client.places

    async def pace(self, piece_s: float) -> None:
        """Wait for the turn to make another piece of a long answer, the last of which took `piece_s`.

        Pieces are made on the event loop. However many answers there are, half of its time is left to the rest.
        """
        now = time.perf_counter()
        start = max(now, self._next_piece_at)
        self._next_piece_at = start + 2 * min(piece_s, LONGEST_PIECE_S)
        await asyncio.sleep(start - now)

    def sweep(self) -> None:
        """End those that are out of time. While memory is short, also those that hold some and have stalled."""
        refusals, self._refusals = self._refusals, self.budget.refusals
        memory_is_short = self._refusals > refusals or self.budget.used > self.budget.limit / 2
        self._sweeps_to_warning -= 1
        for client, wait in self._waiting():
            held = client.held()
            # Less than this pace would not have brought what it holds within the time-out, so a trickle is a stall.
            if client.moved - client.seen_moved > held * STALL_S / self._body_timeout_s:
                client.seen_moved, client.stalled = client.moved, 0
            limit_s, message = self._limits[wait]
            if client.waited * SWEEP_S >= limit_s:
                client.end(RequestError("request_timeout", message.format(limit_s)) if message else None)
            elif held and memory_is_short and client.stalled * SWEEP_S >= STALL_S:
                message = "the transfer stalled while other requests needed its memory (--upload-budget-mb)"
                client.end(RequestError("request_timeout", message))
            client.waited += 1
            client.stalled += 1

    def _waiting(self) -> list[tuple[Client, Wait]]:
        """Those whose turn it is."""
        waiting, working = [], 0
        for client in self._all:
            wait = client.wait()
            if client.seen != (seen := (client.turns, wait)):
                client.seen, client.seen_moved, client.waited, client.stalled = seen, client.moved, 0, 0
            if wait:
                waiting.append((client, wait))
            else:
                working += client.places
        self.saturated = working > self._places * 3 / 4
        return waiting

    def _make_room(self) -> None:
        """End those that have been quiet for longest: several, so that the next arrivals need no search."""
        if self._sweeps_to_warning <= 0:
            self._sweeps_to_warning = WARN_EVERY_S / SWEEP_S
            logger.warning(
                "all %d connections of a process are in use, so the quietest are being closed; "
                "more memory, or a higher `ulimit -Hn`, allows more",
                self._places,
            )
        quietest = sorted((client for client, _ in self._waiting()), key=lambda client: -client.stalled)
        for client in quietest[: self._places // 16 + 3]:
            self.remove(client)
            client.end(None)
