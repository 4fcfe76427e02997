"""From a request's body to encoded images. The body's content decides its form, whatever the content type says."""

import re
from typing import Any

import orjson
import pybase64

from convserve.imaging.frames import format_of
from convserve_service.api.forms import Part, is_multipart, multipart_parts, unquote, urlencoded_parts
from convserve_service.errors import RequestError
from convserve_service.settings import Settings

SPARE_FIELDS = 64  # form fields or JSON values that a request may have beside its images

Entry = bytes | RequestError

_BOM = b"\xef\xbb\xbf"
_HEAD = 1024  # enough text for a data URL's prefix and any format's signature
_JSON_OBJECT = re.compile(rb"""\{\s*(?:["'}]|images?:)""")  # or an attempt at one, whose quotes a shell has changed
_JSON_STRINGS = re.compile(rb'(?:\[\s*)?"')
_JSON_ESCAPES = re.compile(rb"\\[rn]?")
_DATA_URL = re.compile(rb"(?i)\s{0,100}data:(image/)?[^,]{0,200},")
_TO_STANDARD_BASE64 = bytes.maketrans(b"-_", b"+/")


def extract_image(body: bytes, headers: dict[bytes, bytes], settings: Settings) -> bytes:
    """The one image in a body. Whatever else a form holds is passed over."""
    if body[:2] == b"\xff\xd8":  # the usual request, a JPEG, pays for nothing below
        return body
    first, *others = extract_images(body, headers, settings, alone=True)
    if others:
        raise RequestError(
            "bad_request", f"the request has {1 + len(others)} images; only /predict/batch and /embed/batch take many"
        )
    if isinstance(first, RequestError):
        raise first
    return first


def extract_images(body: bytes, headers: dict[bytes, bytes], settings: Settings, alone: bool = False) -> list[Entry]:
    """The one or more images in a body: raw, base64, JSON or a form. An entry that is no image fails alone.

    A body of no such kind is given as it is, for the decoder to refuse and the metrics to count.
    """
    content_type, max_images = headers.get(b"content-type", b""), settings.max_images
    most_fields = max_images + SPARE_FIELDS
    if format_of(body):
        return [body]
    if is_multipart(body, content_type):
        images = _form_images(multipart_parts(body, content_type, most_fields), alone)
    elif _holds_image(body):
        images = [_unwrap(body)]
    elif (entries := _json_entries(body, content_type, max_images)) is not None:
        images = [from_base64(entry) for entry in entries]
    elif (fields := urlencoded_parts(body, most_fields)) and any(_holds_image(field.content) for field in fields):
        images = _form_images(fields, alone)
    else:
        return [body]
    if len(images) > max_images:
        raise too_many(f"{len(images)} images", max_images)
    if not images:
        raise RequestError("empty_image", "the request is empty: it holds no image")
    return images


def from_base64(entry: object) -> Entry:
    """A value from JSON. It may be wrapped in lines, URL-safe, unpadded, or a `data:` URL."""
    return _unwrap(entry.encode()) if isinstance(entry, str) and entry.isascii() else _not_base64()


def as_file(content: bytes) -> Entry:
    """The image that `content` spells, if it is such text. Anything else is left as it is."""
    return content if format_of(content) or not _holds_image(content) else _unwrap(content)


def too_many(found: str, max_images: int) -> RequestError:
    return RequestError("too_many_images", f"the request has {found}; the limit is {max_images} images (--max-images)")


def _form_images(parts: list[Part], alone: bool) -> list[Entry]:
    """Files come before text fields, which may hold a preview of them."""
    files = [part for part in parts if part.is_file]
    images = [part for part in files if _holds_image(part.content)]
    if in_fields := not images:
        images = [part for part in parts if _holds_image(part.content)]
    if not images:  # each is then refused for what it is
        unread = files or parts
        return [part.content for part in unread[: 1 if alone else None]]
    if not alone:
        # Answers are matched to images by their places, so whatever was sent as an image keeps its place.
        names = {part.name for part in images}
        images = [
            part
            for part in (parts if in_fields else files)
            if part.name in names or (part.is_file and not part.is_sidecar)
        ]
    return [as_file(part.content) for part in images]


def _json_entries(body: bytes, content_type: bytes, max_images: int) -> list[object] | None:
    """None for text that only starts as JSON does, such as a log or a CSV file."""
    head = body[:_HEAD].removeprefix(_BOM).lstrip()
    strings = _JSON_STRINGS.match(head)
    if not (
        _JSON_OBJECT.match(head)
        or (head.startswith(b"{") and b"json" in content_type.lower())
        or (strings and _holds_image(_JSON_ESCAPES.sub(b"", head[strings.end() :].partition(b'"')[0])))
    ):
        return None
    # Parsing millions of tiny values would cost far more time and memory than their bytes suggest.
    if body.count(b",") > 2 * max_images + SPARE_FIELDS:
        raise too_many("too many JSON values (an image is one base64 string)", max_images)
    try:
        document = parse_json(body)
    except orjson.JSONDecodeError as error:
        raise RequestError("bad_request", f"the body is not an image, and not valid JSON: {error}") from None
    if isinstance(document, dict):
        if ("image" in document) == ("images" in document):
            raise RequestError("bad_request", 'a JSON body must be {"image": base64} or {"images": [base64, ...]}')
        document = document.get("images", document.get("image"))
    return document if isinstance(document, list) else [document]


def parse_json(text: bytes) -> Any:
    """orjson calls a text invalid when there is no memory to parse it, which is no fault of the client's."""
    try:
        return orjson.loads(text.removeprefix(_BOM))
    except orjson.JSONDecodeError as error:
        if "enough memory" in error.msg:
            raise MemoryError from None
        raise


def _holds_image(content: bytes) -> bool:
    """Whether it is an image, or text that stands for one. Only its start is looked at."""
    head = unquote(content[:_HEAD].removeprefix(_BOM))
    prefix = _DATA_URL.match(head)
    if format_of(content) or (prefix and prefix[1]):
        return True
    digits = _digits(head[prefix.end() if prefix else 0 :])[:72]
    start = _decode(digits[: len(digits) // 4 * 4])
    return bool(start and format_of(start))


def _unwrap(content: bytes) -> Entry:
    """The file that `content` is, or spells in base64 or as a `data:` URL."""
    if format_of(content):
        return content
    text = unquote(content.removeprefix(_BOM))
    if prefix := _DATA_URL.match(text):
        text = text[prefix.end() :]
        if format_of(text):  # it was only percent-encoded
            return text
    file = _decode(_digits(text))
    return _not_base64() if file is None else file


def _digits(text: bytes) -> bytes:
    return text.translate(_TO_STANDARD_BASE64, b" \t\r\n")


def _decode(digits: bytes) -> bytes | None:
    try:
        return pybase64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except ValueError:
        return None


def _not_base64() -> RequestError:
    return RequestError(
        "bad_request", "an image in text must be the file's bytes as a base64 string; URLs and paths are never opened"
    )
