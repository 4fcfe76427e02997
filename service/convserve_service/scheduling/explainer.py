"""Taking turns to look inside models."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from convserve.runtime.memory import release_freed_memory
from convserve_service.errors import OverloadedError
from convserve_service.models.store import ModelStore

FORGET_AFTER_S = 60


class ExplainSlot:
    """Views cost many times a prediction, so they run one at a time and leave the other lanes to predictions.

    The memory that they needed is given back once nobody has asked for a while.
    """

    def __init__(self, store: ModelStore, timeout_s: float) -> None:
        self._store, self._timeout_s = store, timeout_s
        self._lock = asyncio.Lock()
        self._forgetting: asyncio.TimerHandle | None = None

    @contextlib.asynccontextmanager
    async def take(self) -> AsyncIterator[None]:
        try:
            await asyncio.wait_for(self._lock.acquire(), self._timeout_s)
        except TimeoutError:
            raise OverloadedError("other requests are looking inside a model; try again shortly") from None
        if self._forgetting:
            self._forgetting.cancel()
        try:
            yield
        finally:
            self._lock.release()
            self._forgetting = asyncio.get_running_loop().call_later(FORGET_AFTER_S, self._forget)

    def _forget(self) -> None:
        for model in self._store.every():
            model.close_inspector()
        release_freed_memory()
