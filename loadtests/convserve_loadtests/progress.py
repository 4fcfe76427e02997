"""Live progress on stderr: one changing line on a terminal, and a line every ten seconds in a log."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from rich.live import Live
from rich.text import Text

from convserve.terminal import console, note
from convserve_loadtests.driver import Driver
from convserve_loadtests.request_log import RequestOutcome


@contextlib.contextmanager
def live_progress(driver: Driver) -> Iterator[Callable[[], None]]:
    """Yield a function to call often. It draws on the caller's thread: another would compete for the GIL."""
    terminal = sys.stderr.isatty()
    live = Live(console=console(stderr=True), auto_refresh=False, transient=True)
    last_s, last_good = 0.0, 0

    def show() -> None:
        nonlocal last_s, last_good
        if (now := driver.now()) - last_s < (0.5 if terminal else 10):
            return
        counts = driver.log.counts
        good_per_s = (counts[RequestOutcome.GOOD] - last_good) / (now - last_s)
        line = (
            f"{now:.0f}/{driver.load.duration_s:g} s: {good_per_s:,.0f} good/s, "
            f"{counts[RequestOutcome.PENDING]:,} in flight, {counts[RequestOutcome.REFUSED]:,} refused, "
            f"{counts[RequestOutcome.TIMEOUT]:,} time-outs, {counts[RequestOutcome.ERROR]:,} errors"
        )
        last_s, last_good = now, counts[RequestOutcome.GOOD]
        if terminal:
            live.update(Text(line), refresh=True)
        else:
            note(line)

    with live if terminal else contextlib.nullcontext():
        yield show
