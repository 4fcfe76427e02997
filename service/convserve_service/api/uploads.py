"""From a request's body to encoded images. The body's content decides its form, whatever the content type says."""

import io
import re

import orjson
import pybase64
from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header
from starlette.types import Receive

from convserve_service.errors import RequestError
from convserve_service.scheduling.memory_budget import Lease
from convserve_service.settings import Settings

SMALL_BODY = 16_384  # not worth counting against the budget: each connection may buffer more than this anyway
SPARE_FIELDS = 64  # form fields or JSON values that a request may have beside its images

_BOM = b"\xef\xbb\xbf"
_JSON_START = re.compile(rb"(?:\xef\xbb\xbf)?\s{0,1024}[{\[]")  # no image format starts like this
_DATA_URL = re.compile(r"\s*data:[^,]{0,200},")
_TO_STANDARD_BASE64 = bytes.maketrans(b"-_", b"+/")


def check_length(length: int, settings: Settings) -> None:
    if length > settings.max_body_mb * 1e6:
        raise RequestError(
            "body_too_large",
            f"the request is at least {length / 1e6:.4g} MB; the limit is {settings.max_body_mb:g} (--max-body-mb)",
        )


async def read_body(receive: Receive, settings: Settings, lease: Lease) -> bytes:
    """The whole body, within the limit on its size. `lease` grows as it arrives."""
    whole = io.BytesIO()  # grows in place; a list of pieces and their join would hold twice what the lease counts
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise RequestError("client_gone", "the connection closed before the whole body had come")
        piece: bytes = message.get("body", b"")
        length, more = whole.tell() + len(piece), message.get("more_body", False)
        check_length(length, settings)
        if length > SMALL_BODY:
            lease.grow_to(length)
        if not more and length == len(piece):
            return bytes(piece)
        whole.write(piece)
        if not more:
            return whole.getvalue()


def extract_images(body: bytes, headers: dict[bytes, bytes], settings: Settings) -> list[bytes | RequestError]:
    """The one or more images in a raw, multipart or JSON body. An entry that is no image fails alone."""
    content_type, max_images = headers.get(b"content-type", b""), settings.max_images
    images: list[bytes | RequestError]
    if _JSON_START.match(body):
        images = [from_base64(entry) for entry in _json_entries(body, max_images)]
    elif content_type[:10].lower() == b"multipart/" and (body.startswith(b"--") or b"\r\n--" in body[:200]):
        images = list(_form_files(body, content_type, max_images))
    else:
        return [body]
    if len(images) > max_images:
        raise too_many(f"{len(images)} images", max_images)
    if not images:
        raise RequestError("empty_image", "the request is empty: it holds no image")
    return images


def _json_entries(body: bytes, max_images: int) -> list[object]:
    # Parsing millions of tiny values would cost far more time and memory than their bytes suggest.
    if body.count(b",") > 2 * max_images + SPARE_FIELDS:
        raise too_many("too many JSON values (an image is one base64 string)", max_images)
    try:
        document = orjson.loads(body.removeprefix(_BOM))
    except orjson.JSONDecodeError as error:
        raise RequestError("bad_request", f"the body is not an image, and not valid JSON: {error}") from None
    if isinstance(document, dict) and ("image" in document) != ("images" in document):
        entries = document.get("images", document.get("image"))
        return entries if isinstance(entries, list) else [entries]
    raise RequestError("bad_request", 'a JSON body must be {"image": base64} or {"images": [base64, ...]}')


def from_base64(entry: object) -> bytes | RequestError:
    """Takes base64 as people send it: wrapped in lines, URL-safe, unpadded, or as a `data:` URL."""
    if isinstance(entry, str) and entry.isascii():
        text = entry[prefix.end() :] if (prefix := _DATA_URL.match(entry)) else entry
        digits = text.encode().translate(_TO_STANDARD_BASE64, b" \t\r\n")
        try:
            return pybase64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
        except ValueError:
            pass
    return RequestError(
        "bad_request", "an image in JSON must be the file's bytes as a base64 string; URLs and paths are never opened"
    )


def _form_files(body: bytes, content_type: bytes, max_images: int) -> list[bytes]:
    """The parts that have a file name, under any field name; if none has, every part."""
    parts: list[list[bytes]] = []
    with_file_name: set[int] = set()
    complete = False

    def begin_part() -> None:
        if len(parts) >= max_images + SPARE_FIELDS:
            raise too_many(f"over {len(parts)} form fields", max_images)
        parts.append([])

    def read_header(data: bytes, start: int, end: int) -> None:
        if re.search(rb"(?i);\s*filename\*?=", data[start:end]):
            with_file_name.add(len(parts) - 1)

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
                "on_header_value": read_header,
                "on_part_data": lambda data, start, end: parts[-1].append(data[start:end]),
                "on_end": end_form,
            },
        ).write(body)
    except FormParserError as error:
        raise RequestError("bad_request", f"the multipart body is malformed: {error}") from None
    if not complete:
        raise RequestError("bad_request", "the multipart body is truncated: its closing boundary is missing")
    return [b"".join(part) for number, part in enumerate(parts) if number in with_file_name or not with_file_name]


def too_many(found: str, max_images: int) -> RequestError:
    return RequestError("too_many_images", f"the request has {found}; the limit is {max_images} images (--max-images)")
