import pytest

from kit import colour_model, serving


@pytest.fixture(scope="session")
def slow(tmp_path_factory):
    """The colour model, too heavy for the event loop."""
    return colour_model(tmp_path_factory.mktemp("models") / "slow.onnx", ballast=6)


@pytest.fixture(scope="module", params=["threads", "processes"])
def server(request, colours, tmp_path_factory):
    """A real server in each of its two shapes. The second model names the colours in German."""
    german = colour_model(tmp_path_factory.mktemp("models") / "farben.onnx", ["rot", "grün", "blau"], fragile=True)
    workers = 1 if request.param == "threads" else 2
    with serving(colours, german, "--cores", 2, "--workers", workers) as running:
        yield running
