"""The forms in which a body can hold images."""

import base64
import json
from urllib.parse import quote, quote_from_bytes, urlencode

import numpy as np
import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from convserve_service.api.forms import unquote
from convserve_service.api.images import extract_image, extract_images
from convserve_service.errors import RequestError
from convserve_service.settings import Settings
from kit import encode, plain

NOISE = np.random.default_rng(0).integers(0, 256, (24, 24, 3), np.uint8)  # its base64 has every digit
IMAGE, OTHER = encode(NOISE), plain("blue", format="JPEG")
TEXT = base64.b64encode(IMAGE).decode()
URL = f"data:image/png;base64,{TEXT}"
MULTIPART = "multipart/form-data; boundary=edge"
SETTINGS = Settings(max_images=4)


def field(name, content):
    return f'name="{name}"\r\n\r\n'.encode() + as_bytes(content)


def file(name, content, file_name="a.png", kind="application/octet-stream"):
    return f'name="{name}"; filename="{file_name}"\r\nContent-Type: {kind}\r\n\r\n'.encode() + as_bytes(content)


def form(*parts):
    return b"".join(b"--edge\r\nContent-Disposition: form-data; " + part + b"\r\n" for part in parts) + b"--edge--\r\n"


def as_bytes(content):
    return content.encode() if isinstance(content, str) else content


def found(extract, body, content_type=""):
    return extract(as_bytes(body), {b"content-type": content_type.encode()}, SETTINGS)


SPELLINGS = {
    "base64": TEXT,
    "data URL": URL,
    "data URL of no type": f"data:application/octet-stream;base64,{TEXT}",
    "data URL with parameters": f"DATA:image/png;name=cat.png;charset=utf-8;base64,{TEXT}",
    "data URL without base64": f"data:image/png,{quote_from_bytes(IMAGE)}",
    "in lines": base64.encodebytes(IMAGE).decode().replace("\n", "\r\n"),
    "URL-safe": base64.urlsafe_b64encode(IMAGE).decode().rstrip("="),
    "padded with white space": f" \n{TEXT}\n",
}
CARRIERS = {
    "body": lambda text: (text, "text/plain"),
    "body of a form's type": lambda text: (text, "application/x-www-form-urlencoded"),
    "body after a byte order mark": lambda text: ("\ufeff" + text, ""),
    "JSON string": lambda text: (json.dumps(text).replace("/", "\\/"), "application/json"),
    "JSON list": lambda text: (json.dumps([text], indent=1), "application/json"),
    "JSON object": lambda text: (json.dumps({"id": 7, "image": text}), ""),
    "form field": lambda text: (form(field("caption", "a cat"), field("photo", text)), MULTIPART),
    "form file": lambda text: (form(file("photo", text, "cat.b64", "text/plain")), MULTIPART),
    "form under another type": lambda text: (form(field("photo", text)), "application/json"),
}


@pytest.mark.parametrize("carrier", CARRIERS)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_an_image_as_text(spelling, carrier):
    request = CARRIERS[carrier](SPELLINGS[spelling])
    assert found(extract_image, *request) == IMAGE
    assert found(extract_images, *request) == [IMAGE]


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF"])
def test_every_format_is_known_in_base64(format):
    image = encode(NOISE, format)
    assert found(extract_image, base64.b64encode(image)) == image


@pytest.mark.parametrize(
    "body",
    [
        urlencode({"image": URL}),
        urlencode({"user[name]": "Ann Lee", "empty": "", "photo": TEXT, "note": "50% & more"}),
        urlencode({"image": base64.encodebytes(IMAGE)}),
        urlencode({"image": IMAGE}),  # requests.post(data={"image": file.read()})
        f"token=abc&image={URL}",  # joined by hand, so + and = are as they were
        quote(URL, safe=""),  # curl --data-urlencode @file
    ],
    ids=range(6),
)
def test_a_url_encoded_form(body):
    assert (found(extract_image, body), found(extract_images, body)) == (IMAGE, [IMAGE])


@given(st.binary())
def test_unquote_undoes_percent_encoding(data):
    assert unquote(quote_from_bytes(data).encode()) == data


@pytest.mark.parametrize(
    "other",
    [
        field("caption", "data: taken in May, by Ann"),
        field("make", "BMW 320d, the estate, in blue"),
        field("empty", ""),
        field("preview", "data:image/jpeg;base64," + base64.b64encode(OTHER).decode()),
        file("metadata", '{"id": 7}', "blob", "application/json"),  # a Blob in a browser's FormData
        file("second", "", ""),  # a file input that was left empty
    ],
    ids=range(6),
)
def test_a_form_with_one_image_and_other_parts_is_one_image(other):
    for body in (form(other, file("photo", IMAGE)), form(file("photo", IMAGE), other)):
        assert found(extract_image, body, MULTIPART) == IMAGE
        assert found(extract_images, body, MULTIPART) == [IMAGE]


@pytest.mark.parametrize("other", [b"%PDF-1.7", b"a note", b""])
def test_a_file_that_is_no_image_is_passed_over_but_keeps_its_place_in_a_batch(other):
    body = form(file("a", other, "note"), file("b", IMAGE))
    assert found(extract_image, body, MULTIPART) == IMAGE
    assert found(extract_images, body, MULTIPART) == [other, IMAGE]


def test_a_bad_entry_among_text_fields_keeps_its_place():
    fields = [("id", "7"), ("images", "oops"), ("images", URL), ("images", "data:image/png;base64,*")]
    for request in ((form(*(field(*each) for each in fields)), MULTIPART), (urlencode(fields),)):
        first, second, third = found(extract_images, *request)
        assert (first, second, third.code) == (b"oops", IMAGE, "bad_request")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (form(field("a", URL), field("b", IMAGE)), "2 images; only /predict/batch"),
        (urlencode({"a": URL, "b": TEXT}), "2 images; only /predict/batch"),
        (TEXT[:200] + "*" + TEXT[200:], "base64"),
        ("&".join(["a=1"] * 100), "over 68 form fields"),
        (json.dumps([TEXT] * 5), "the limit is 4"),
        (json.dumps([TEXT])[:-2], "not valid JSON"),
        (f"{{image: {TEXT}}}", "not valid JSON"),  # Windows' cmd has taken the quotes
    ],
    ids=range(7),
)
def test_a_refusal_names_the_cause(body, cause):
    with pytest.raises(RequestError, match=cause):
        found(extract_image, body)


@pytest.mark.parametrize(
    "text",
    [
        "[INFO] the server has started",
        "[1] Smith, " + "Lee, " * 999,
        '["cat", "dog"]',
        "[]",
        '"name","age"\n' + '"Ann","7"\n' * 999,
        "{\\rtf1\\ansi a letter}",
        "{{ image }}",
        "BM",
        "BMW makes cars, and this is a note about them.",
        "colour=red",
        "-- a comment\r\n",
        base64.b64encode(b"some words, which are no image").decode(),
        "data:text/plain;base64,aGVsbG8=",
    ],
    ids=range(13),
)
def test_text_is_called_not_an_image(server, text):
    reply = server.post("/predict", text.encode(), "text/plain")
    assert (reply.status, reply.json["code"]) == (415, "unsupported_image")
    assert "not an image" in reply.json["error"]


def test_every_route_takes_text(server):
    body = urlencode({"image": URL}).encode()
    expected = server.post("/predict", IMAGE).json["predictions"]
    assert server.post("/predict", body).json["predictions"] == expected
    assert server.post("/predict/batch", body).json["results"] == [{"predictions": expected}]
    assert server.post("/models/colours/explain", body).json["explained"]["label"] == expected[0]["label"]
    assert server.post("/predictions/colours", body).json == {each["label"]: each["probability"] for each in expected}


def test_json_that_there_is_no_memory_to_parse_is_not_called_invalid(monkeypatch):
    def fail(_):
        raise orjson.JSONDecodeError("Not enough memory to allocate buffer for parsing", "", 0)

    monkeypatch.setattr(orjson, "loads", fail)
    with pytest.raises(MemoryError):
        extract_image(json.dumps({"image": TEXT}).encode(), {}, Settings())
