"""`convserve load`."""

import gc
import signal
import sys
import threading
from pathlib import Path
from typing import Annotated

import typer

from convserve_loadtests.protocols import Protocol
from convserve_loadtests.shapes import DEFAULT_DURATION_S, Shape

EXIT_FAILED = 3  # 1 is an error, and 2 a wrong command line
EXIT_INTERRUPTED = 130


def command(
    url: Annotated[str, typer.Argument(help="The server's root, or the route that takes images.")],
    images: Annotated[Path, typer.Option(help="An image, a folder or a CSV. Labels, as for eval, add accuracy.")],
    rate: Annotated[
        float | None, typer.Option(help="Open loop: Poisson arrivals a second (default: 20). With --slo: first guess.")
    ] = None,
    concurrency: Annotated[
        int | None, typer.Option(help="Closed loop: connections that each send as soon as they are answered.")
    ] = None,
    duration: Annotated[
        float | None, typer.Option(help="Seconds, of each trial with --slo. Default: 10; ramp and spike 60; soak 1800.")
    ] = None,
    shape: Annotated[Shape, typer.Option(help="How the load changes. --rate or --concurrency is its peak.")] = "steady",
    slo: Annotated[
        list[str] | None, typer.Option(help="Find the highest rate that meets a bound such as p99=200ms. Repeatable.")
    ] = None,
    trials: Annotated[int, typer.Option(help="The most trials that --slo runs.")] = 10,
    require: Annotated[
        list[str] | None,
        typer.Option(help="Exit with 3 unless this holds: p99=200ms, good_per_s=50, failed=1%, top1=75%. Repeatable."),
    ] = None,
    protocol: Annotated[Protocol, typer.Option(help="How an image goes into a request.")] = "raw",
    header: Annotated[list[str] | None, typer.Option(help="'Name: value', sent with each request. Repeatable.")] = None,
    labels: Annotated[
        Path | None, typer.Option(help="One class a line, for accuracy on a server that does not list its classes.")
    ] = None,
    timeout: Annotated[float, typer.Option(help="Seconds after which a request counts as timed out.")] = 10,
    max_connections: Annotated[int, typer.Option(help="The most requests in flight in an open loop.")] = 1000,
    max_images_mb: Annotated[float, typer.Option(help="Memory for images. A random sample of them fills it.")] = 512,
    seed: Annotated[int, typer.Option(help="For the arrival times and the order of images.")] = 0,
    json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
    html: Annotated[Path | None, typer.Option(help="Also write a self-contained page with charts.")] = None,
) -> None:
    """Load-test a running server: failures, whether it keeps up, latency, accuracy, and where the time went."""
    # aiohttp, numpy and pydantic take most of a second to import; --help should not.
    from convserve.outputs import check_output
    from convserve.terminal import note
    from convserve_loadtests.display import show
    from convserve_loadtests.formatting import cautions
    from convserve_loadtests.load_test import load_test
    from convserve_loadtests.settings import LoadSettings

    if sys.platform == "win32":
        from asyncio import run
    else:
        from uvloop import run

    settings = LoadSettings.checked(
        url=url,
        images=images,
        rate=rate,
        concurrency=concurrency,
        duration_s=DEFAULT_DURATION_S[shape] if duration is None else duration,
        shape=shape,
        protocol=protocol,
        slo=slo or (),
        trials=trials,
        require=require or (),
        timeout_s=timeout,
        max_connections=max_connections,
        max_images_mb=max_images_mb,
        header=header or (),
        labels=labels,
        seed=seed,
    )
    if html:
        check_output("--html", html, "page", inputs=[images, labels])

    # By default the collector walks the requests in flight over and over, and its pauses would count as latency.
    gc.freeze()
    gc.set_threshold(100_000)
    report = run(load_test(settings, _interrupt()))
    if json:
        print(report.json())
    else:
        show(report)
    for caution in cautions(report):
        note(caution)
    if html:
        from convserve_loadtests.html_report import write_page

        write_page(report, html)
        note(f"Wrote {html}")
    if not report.passed:
        raise typer.Exit(EXIT_INTERRUPTED if report.interrupted else EXIT_FAILED)


def _interrupt() -> threading.Event:
    """An event that the first Ctrl-C sets. The second ends the process at once."""
    event = threading.Event()

    def stop(*_: object) -> None:
        event.set()
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    signal.signal(signal.SIGINT, stop)
    return event
