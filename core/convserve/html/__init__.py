"""Reports as single HTML pages, which have no script and load nothing."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

import jinja2

from convserve.files import replacing
from convserve.terminal import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Table:
    """The first cell of each row names it. `headings` may be empty."""

    headings: Sequence[str]
    rows: Sequence[Sequence[object]]


@dataclass(frozen=True)
class Chart:
    svg: str  # an `<svg>` element
    description: str  # for a reader who cannot see it

    @classmethod
    def of(cls, figure: "Figure", description: str) -> Self:
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
        return cls("<svg" + text.getvalue().partition("<svg")[2], description)


@dataclass(frozen=True)
class Thumbnail:
    png: bytes
    title: str
    caption: str
    path: str  # of the image's file; its name is shown


@dataclass(frozen=True)
class Gallery:
    thumbnails: Sequence[Thumbnail]


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[str | Table | Chart | Gallery]  # a string is a paragraph of plain text


def write_html(path: Path, template: Path, /, **values: object) -> None:
    """Fill in `template`, which extends base.html. Every value is escaped, and its control characters spelled out."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([template.parent, Path(__file__).parent]),
        autoescape=True,
        finalize=lambda value: value if hasattr(value, "__html__") else printable(value),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["data_uri"] = lambda data, kind: f"data:{kind};base64,{base64.b64encode(data).decode()}"
    environment.filters["file_name"] = lambda path: Path(path).name
    page = environment.get_template(template.name).render(values)
    with replacing(path) as draft:
        draft.write_text(page, "utf-8")
