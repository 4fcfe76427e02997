"""Follows a page of the manual as a reader would: its `sh` commands one by one, and its `python` blocks whole."""

import contextlib
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from kit import serving

CHECKOUT = Path(__file__).parents[1]
PAGE_PORT = re.compile(r"(127\.0\.0\.1|localhost):8000")


class Step(NamedTuple):
    language: str
    code: str


def steps(page):
    """The commands and programs of `page`, a path such as "docs/guide.md", in order."""
    found = []
    for language, code in re.findall(r"^ *```(\w*)\n(.*?)^ *```", (CHECKOUT / page).read_text(), re.M | re.S):
        if language == "python":
            found.append(Step(language, code))
        elif language == "sh":
            lines = (line.strip() for line in code.replace("\\\n", "").splitlines())
            found += [Step(language, line) for line in lines if line and not line.startswith("#")]
    return found


class Reader(contextlib.ExitStack):
    """Runs a page's steps in `folder`. A step that fails, or that is still unrun at the end, fails the test.

    `convserve serve` goes on in the background as `server`, in place of any earlier one. It takes a free port, which
    stands for 8000 in later steps. Commands that start with one of `skip` are only collected, in `skipped`.
    """

    def __init__(self, page, folder, skip=("pip ", "docker ")):
        super().__init__()
        self.folder, self.server = folder, None
        self.skipped = [step.code for step in steps(page) if step.code.startswith(skip)]
        self._left = [step for step in steps(page) if step.code not in self.skipped]
        self._running = self.enter_context(contextlib.ExitStack())
        self.push(self._check_finished)

    def run_through(self, text):
        """Run the steps up to and including the next that holds `text`, and give that one's stdout."""
        assert any(text in step.code for step in self._left), f"no step that is left holds {text!r}"
        while True:
            output = self._run(step := self._left.pop(0))
            if text in step.code:
                return output

    def _run(self, step):
        if step.code.startswith("convserve serve"):
            arguments = [word for word in shlex.split(step.code, comments=True)[2:] if word != "&"]
            self._running.close()
            self.server = self._running.enter_context(serving(*arguments, cwd=self.folder))
            return ""
        code = PAGE_PORT.sub(lambda _: f"127.0.0.1:{self.server.port}", step.code)
        program = [sys.executable] if step.language == "python" else ["bash", "-e", "-o", "pipefail"]
        environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
        done = subprocess.run(
            [*program, "-c", code], cwd=self.folder, env=environment, capture_output=True, text=True, timeout=600
        )
        assert done.returncode == 0, f"{step.code}\n{done.stdout}{done.stderr}"
        return done.stdout

    def _check_finished(self, failure, *_):
        assert failure or not self._left, f"the test never ran: {self._left[0].code}"
