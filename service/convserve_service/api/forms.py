"""The parts of an HTML form: multipart, or URL-encoded."""

import binascii
import re
from typing import NamedTuple

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from convserve.imaging.frames import format_of
from convserve_service.errors import RequestError

_MULTIPART = re.compile(rb"(?i)--[^\r\n]{1,198}\r\ncontent-(?:disposition|type|length):")
_URLENCODED = re.compile(rb"[\w.%+\[\]-]{1,200}=")
_FIELD_NAME = re.compile(rb'(?i);\s*name="?([^";]*)')
_FILE_NAME = re.compile(rb'(?i);\s*filename\*?="?([^";]?)')


class Part(NamedTuple):
    name: bytes
    content: bytes
    is_file: bool = False
    is_sidecar: bool = False  # a file that was not sent as an image: JSON, or a file input that was left empty


def is_multipart(body: bytes, content_type: bytes) -> bool:
    if content_type[:10].lower() == b"multipart/":
        return body.startswith(b"--") or b"\r\n--" in body[:200]
    return bool(_MULTIPART.match(body))


def multipart_parts(body: bytes, content_type: bytes, most: int) -> list[Part]:
    parts: list[tuple[list[bytes], list[bytes]]] = []  # each one's header values, and its pieces
    complete = False

    def begin_part() -> None:
        _check_count(len(parts) + 1, most)
        parts.append(([], []))

    def end_form() -> None:
        nonlocal complete
        complete = True

    # A client that sets the content type by hand loses the boundary, but the body's first line has it too.
    boundary = parse_options_header(content_type)[1].get(b"boundary") or body[2:200].partition(b"\r\n")[0]
    try:
        MultipartParser(
            boundary,
            {
                "on_part_begin": begin_part,
                "on_header_value": lambda data, start, end: parts[-1][0].append(data[start:end]),
                "on_part_data": lambda data, start, end: parts[-1][1].append(data[start:end]),
                "on_end": end_form,
            },
        ).write(body)
    except FormParserError as error:
        raise RequestError("bad_request", f"the multipart body is malformed: {error}") from None
    if not complete:
        raise RequestError("bad_request", "the multipart body is truncated: its closing boundary is missing")
    return [_part(headers, b"".join(pieces)) for headers, pieces in parts]


def urlencoded_parts(body: bytes, most: int) -> list[Part]:
    """Empty if it is no such form. Text stays quoted: a `+` there is more often base64's, unescaped, than a space."""
    if not _URLENCODED.match(body):
        return []
    _check_count(body.count(b"&") + 1, most)
    fields = (field.partition(b"=") for field in body.split(b"&"))
    return [
        Part(name, unquote(value.replace(b"+", b" ")) if format_of(unquote(value[:200])) else value)
        for name, _, value in fields
    ]


def unquote(text: bytes) -> bytes:
    """Undoes percent-encoding. Quoted-printable is the same but for its sign, and its decoder is written in C:
    urllib's would hold up the event loop for seconds on a large image, and take many times its size.
    """
    return binascii.a2b_qp(text.rstrip(b"=\r\n").replace(b"%", b"=")) if b"%" in text else text


def _part(headers: list[bytes], content: bytes) -> Part:
    about = b";".join(headers)
    name, file_name = _FIELD_NAME.search(about), _FILE_NAME.search(about)
    is_json = any(header.lower().startswith(b"application/json") for header in headers)
    is_sidecar = is_json or not (content or (file_name and file_name[1]))
    return Part(name[1] if name else b"", content, bool(file_name), is_sidecar)


def _check_count(fields: int, most: int) -> None:
    if fields > most:
        raise RequestError("too_many_images", f"the request has over {most} form fields, the limit (--max-images)")
