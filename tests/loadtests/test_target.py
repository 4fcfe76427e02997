import socket

import pytest
from aiohttp import web

from convserve.errors import ConvserveError
from convserve_loadtests.protocols import encode
from kit import colour_folders

MODELS = {
    "default": "first",
    "models": [
        {"name": "first", "labels": ["red", "green", "blue"], "class_ids": None},
        {"name": "second", "labels": ["x", "y", "z", "w"], "class_ids": ["none", "red", "green", "blue"]},
    ],
}


@pytest.mark.parametrize(
    ("prefix", "path", "protocol", "route", "model"),
    [
        ("", "", "raw", "/predict", "first"),
        ("", "/?top_k=1", "json", "/predict?top_k=1", "first"),
        ("", "/", "v2", "/v2/models/first/infer", "first"),
        ("", "/models/second/predict", "multipart", "/models/second/predict", "second"),
        ("", "/v2/models/second/versions/1/infer", "v2", "/v2/models/second/versions/1/infer", "second"),
        ("", "/predictions/second", "raw", "/predictions/second", "second"),
        ("/api", "/api/models/second/predict", "raw", "/api/models/second/predict", "second"),
        ("/absent", "/inference", "raw", "/inference", None),
    ],
)
def test_the_url_gives_the_route_and_the_model(stub, load, images, prefix, path, protocol, route, model):
    stub.pages[f"{prefix}/models"] = lambda: web.json_response(MODELS)
    report = load(stub.url + path, protocol=protocol, rate=240, duration_s=0.05)
    assert {post[0] for post in stub.posts} == {route}
    assert {post[2] for post in stub.posts} == {encode(protocol, p.read_bytes())[0] for p in images.rglob("*.png")}
    assert report.model == model
    # The stub always answers class 0.
    assert report.summary.top1 == {"first": 4 / 12, "second": 0, None: None}[model]


def test_labels_give_accuracy_on_a_server_that_lists_none(stub, load, tmp_path):
    (tmp_path / "labels.txt").write_text("blue\nred\ngreen\n")
    summary = load(stub.url, labels=tmp_path / "labels.txt", rate=60).summary
    assert (summary.top1, summary.scored) == (4 / 12, 12)


@pytest.mark.parametrize("layout", ["wrapped/wrapped", "test", "by-camera"])
def test_labels_are_found_as_eval_finds_them(stub, load, tmp_path, layout):
    stub.pages["/models"] = lambda: web.json_response(MODELS)
    colour_folders(tmp_path / layout)
    summary = load(stub.url, images=tmp_path, rate=60, require=["top1=0%"]).summary
    assert (summary.top1, summary.scored) == (4 / 12, 12)


def test_training_images_are_not_sent_where_the_data_has_a_held_out_split(stub, load, tmp_path, capsys):
    stub.pages["/models"] = lambda: web.json_response(MODELS)
    colour_folders(tmp_path / "train")
    colour_folders(tmp_path / "val", each=1)
    assert load(stub.url, images=tmp_path).image_count == 3
    assert "val split" in capsys.readouterr().err


@pytest.mark.parametrize(("listing", "top1"), [(MODELS, 0.5), ({}, None)])
def test_a_csv_names_the_images_and_their_labels(stub, load, images, tmp_path, listing, top1):
    stub.pages["/models"] = lambda: web.json_response(listing)
    files = [images / "blue/0.png", images / "blue/1.png"]
    (tmp_path / "list.csv").write_text(f"path,label\n{files[0]},red\n{files[1]},green\n")
    assert load(stub.url, images=tmp_path / "list.csv").summary.top1 == top1
    assert {post[2] for post in stub.posts} == {file.read_bytes() for file in files}


def test_images_without_labels_are_sent_without_a_word(stub, load, images, capsys):
    stub.pages["/models"] = lambda: web.json_response(MODELS)
    assert [load(stub.url, images=path).image_count for path in (images / "red", images / "red/0.png")] == [4, 1]
    assert capsys.readouterr().err == ""


def test_unknown_classes_are_a_note_unless_accuracy_is_required(stub, load, capsys):
    stub.pages["/models"] = lambda: web.json_response({"default": "m", "models": [{"name": "m", "labels": ["cat"]}]})
    assert load(stub.url).summary.top1 is None
    assert "Accuracy is not measured: the model has no class called 'blue'" in capsys.readouterr().err
    with pytest.raises(ConvserveError, match="no class called 'blue'"):
        load(stub.url, require=["top1=50%"])


def test_a_server_with_answers_of_its_own_kind_is_judged_by_status(stub, load):
    async def plain(number):
        return web.Response(text="cat")

    stub.answer = plain
    stub.pages["/models"] = stub.pages["/metrics"] = lambda: web.Response(text="<html>{a b} c</html>")
    summary = load(stub.url).summary
    assert (summary.good, summary.errors, summary.server) == (4, 0, None)


def test_headers_are_sent_and_credentials_are_not_reported(stub, load):
    report = load(stub.url.replace("//", "//ann:secret@"), header=["x-key: hush", "content-type: image/png"])
    headers = stub.posts[-1][1]
    assert (headers["X-Key"], headers.getall("Content-Type")) == ("hush", ["image/png"])
    assert headers["Authorization"].startswith("Basic ")
    assert "secret" not in report.json()
    assert "hush" not in report.json()


def test_large_images_arrive_whole_and_the_memory_limit_takes_a_sample(stub, load, tmp_path, capsys):
    for number in range(3):
        (tmp_path / f"{number}.jpg").write_bytes(bytes([number]) * 2_000_000)
    assert load(stub.url, images=tmp_path, max_images_mb=5).image_count == 2
    assert {len(post[2]) for post in stub.posts} == {2_000_000}
    assert "Using 2 of 3 images" in capsys.readouterr().err


def test_a_wrong_route_fails_at_once_with_the_servers_words(stub, load):
    async def missing(number):
        return web.Response(status=404, text="no such\nmodel")

    stub.answer = missing
    with pytest.raises(ConvserveError, match=r"/predict failed \(HTTP 404 no such\\nmodel\)"):
        load(stub.url, duration_s=60)
    assert len(stub.posts) == 5


def test_a_server_that_is_down_fails_at_once(load_in_real_time):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(ConvserveError, match="Connection refused"):
            load_in_real_time(f"http://127.0.0.1:{reserved.getsockname()[1]}", duration_s=60)


def test_v2_needs_a_route_where_the_server_names_no_model(stub, load):
    with pytest.raises(ConvserveError, match="/v2/models/NAME/infer"):
        load(stub.url, protocol="v2")


def test_a_folder_without_images_is_refused(stub, load, tmp_path):
    with pytest.raises(ConvserveError, match="has no images"):
        load(stub.url, images=tmp_path)
