"""Load from several machines, with Locust. docs/load-testing.md gives the commands.

Each worker needs this file, the images, and `pip install locust` beside convserve.
"""

import functools
import random
from argparse import ArgumentParser
from pathlib import Path
from typing import get_args

from locust import FastHttpUser, events, task

from convserve.datasets import image_files
from convserve.errors import DataError
from convserve_loadtests.protocols import Protocol, encode, top_answer


def add_options(parser: ArgumentParser) -> None:
    """The master passes these on to its workers."""
    parser.add_argument("--images", default="images", help="A folder of images, at this path on every worker.")
    parser.add_argument("--route", default="/predict", help="The route that takes images.")
    parser.add_argument("--protocol", default="raw", choices=get_args(Protocol))
    parser.add_argument("--think-time", type=float, default=1.0, help="A user's mean pause in seconds; 0 for none.")


events.init_command_line_parser.add_listener(add_options)


@functools.cache
def encoded_images(folder: str, protocol: Protocol) -> list[tuple[bytes, dict[str, str]]]:
    """Read once for all of a worker's users."""
    if not (payloads := [encode(protocol, path.read_bytes()) for path in image_files(Path(folder))]):
        raise DataError(f"{folder} has no images on this worker; check --images")
    return payloads


class Visitor(FastHttpUser):
    """Sends a random image, waits for the answer, and pauses for a random time."""

    def wait_time(self) -> float:
        mean_s = self.environment.parsed_options.think_time
        return random.expovariate(1 / mean_s) if mean_s > 0 else 0

    @task
    def predict(self) -> None:
        options = self.environment.parsed_options
        # Read in the task, not on start: only a task's errors reach the master and its exit code.
        body, headers = random.choice(encoded_images(options.images, options.protocol))
        # Locust adds to the headers that it is given, so it gets a copy.
        with self.client.post(options.route, body, headers=dict(headers), catch_response=True) as response:
            if response.status_code == 200 and top_answer(response.content) is None:
                response.failure("no prediction in the answer")
