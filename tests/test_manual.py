"""The manual names only what exists: pages, headings, options and error codes."""

import functools
import re

import pytest
from typer.main import get_command

from convserve.cli import COMMANDS, _app
from convserve_service.errors import CLIENT_GONE, STATUSES
from convserve_service.settings import Settings
from manual import CHECKOUT

PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]
CODE_BLOCK = re.compile(r"^ *```.*?^ *```", re.M | re.S)
OPTION = re.compile(r"(?<![\w-])--[a-z][\w-]*")
OTHER_PROGRAMS_OPTIONS = {
    "--format",  # buildah
    *("--nnodes", "--nproc-per-node"),  # torchrun
    *("--route", "--think-time"),  # loadtests/locustfile.py
    *("--build-only", "--sweep-only", "--tables-only"),  # make bench
}

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return CODE_BLOCK.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def table(heading):
    """The cells of each row of the table under a heading of docs/serving.md, without its head and code quotes."""
    section = re.search(rf"^#+ {heading}\n(.*?)^#", prose(CHECKOUT / "docs/serving.md"), re.M | re.S)[1]
    return [row.replace("`", "").split(" | ") for row in re.findall(r"^\| (.*) \|$", section, re.M)[1:]]


@functools.cache
def options_of(command):
    parameters = get_command(_app(command)).commands[command].params
    names = {name for parameter in parameters for name in (*parameter.opts, *parameter.secondary_opts)}
    return {name for name in names if name.startswith("--")}


@every_page
def test_every_relative_link_resolves(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page))
    assert [link for link in links if not resolves(link)] == []


@every_page
def test_every_option_exists(page):
    """One that follows a command must be that command's. One that stands alone may also be another program's."""
    blocks = "\n".join(CODE_BLOCK.findall(page.read_text())).replace("\\\n", "")
    quoted = [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(page))]
    alone, known, unknown = set(), OTHER_PROGRAMS_OPTIONS.union(*map(options_of, COMMANDS)), set()
    for code in [*re.split(r"\n|&&| \| |#", blocks), *quoted]:
        if called := re.search(rf"(?:^|convserve )({'|'.join(COMMANDS)}) (.*)", code):
            unknown |= set(OPTION.findall(called[2])) - options_of(called[1]) - {"--help"}
        else:
            (alone if code.startswith("--") else known).update(OPTION.findall(code))
    assert unknown | (alone - known - {"--help", "--version"}) == set()


def test_one_table_has_every_option_of_serve_with_its_variable_and_default():
    def shown(default):
        return "unset" if default is None else "off" if default is False else str(default)

    expected = []
    for name, field in Settings.model_fields.items():
        flag, variable = "--" + name.replace("_", "-"), Settings.model_config["env_prefix"] + name.upper()
        expected.append([flag if flag in options_of("serve") else "no flag", variable, shown(field.default)])
    rows = [row[:3] for row in table("Options")]
    assert sorted(rows) == sorted(expected)
    assert {row[0] for row in rows} - {"no flag"} == options_of("serve")


def test_one_table_has_every_error_code_with_its_status():
    listed = {code: int(status) for status, codes in table("Errors") for code in codes.split(", ")}
    assert listed == {code: status for code, status in STATUSES.items() if status != CLIENT_GONE}
