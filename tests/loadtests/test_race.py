import os

import pytest

from benchmarks.serving.charts import draw, draw_trained
from benchmarks.serving.decoding import FORMATS, race_decoders
from benchmarks.serving.markdown import at_their_best, comparisons, rewrite, tables, trained_models
from benchmarks.serving.measures import closed_loop, top_answers
from benchmarks.serving.rows import DECODE, PLAIN_INSTALL, TRAINED
from benchmarks.serving.runner import RowRunner
from benchmarks.serving.servers import Entrant, running
from benchmarks.serving.trained import Contender, race_trained
from kit import colour_folders, plain, scene


def entrant(server, median, settings=(), source="file", top1=0.8):
    """Three rounds, of which one is far out."""
    figures = {"engine": "openvino", "errors": 0, "ready_s": 1, "idle_mb": 9, "loaded_mb": 9}
    rounds = [figures | {"value": median * factor} for factor in (5, 1, 0.9)]
    return {"server": server, "source": source, "settings": dict(settings), "rounds": rounds, "top1": top1}


def ours(at_defaults, as_plain_install, **more):
    return [entrant("convserve", at_defaults, **more), entrant("convserve", as_plain_install, PLAIN_INSTALL, **more)]


def record(*entrants, **more):
    return {"hardware": "a CPU", "date": "2027-01-01", "versions": {"python": 3}, "entrants": entrants, **more}


RESULTS = {
    "vit": record(*ours(100, 50), entrant("mosec", 40), entrant("triton", 80)),
    "vit-optimised": record(*ours(300, 150, top1=0.796), entrant("mosec", 100, top1=0.76), entrant("triton", 90)),
    "alone": record(*ours(10, 20), entrant("fastapi", 25), entrant("mosec", 30), entrant("triton", 0)),
    "tiny": record(*ours(4000, 3000), *ours(2000, 1000, source="folder"), entrant("triton", 1000)),
}


def test_ratios_are_of_medians_against_the_best_peer_that_answered():
    assert [line.strip("| ").split(" | ")[1:] for line in tables(RESULTS)["summary"].splitlines()[2:]] == [
        ["100.0/s", "80.0/s (triton, openvino)", "**1.25x**", "50.0/s (0.62x)", "100.0%, 100.0%"],
        ["300.0/s", "100.0/s (mosec, openvino)", "**3.00x**", "150.0/s (1.50x)", "99.5%, 95.0%"],
        ["10.0 ms", "25.0 ms (fastapi, openvino)", "**0.40x** the latency", "20.0 ms (0.80x)"],
        ["4,000/s", "1,000/s (triton, openvino)", "**4.00x**", "3,000/s (3.00x)", "100.0%, 100.0%"],
        ["2,000/s", "1,000/s (triton, openvino)", "**2.00x**", "1,000/s (1.00x)", "100.0%, 100.0%"],
    ]


def test_the_page_keeps_its_own_words(tmp_path):
    (tmp_path / "page.md").write_text("Before\n<!-- summary -->\nold\n<!-- /summary -->\nAfter\n")
    rewrite(tmp_path / "page.md", {"summary": "new"})
    assert (tmp_path / "page.md").read_text() == "Before\n<!-- summary -->\nnew\n<!-- /summary -->\nAfter\n"
    draw(comparisons(RESULTS), tmp_path / "chart.svg")
    assert "2.50x" in (tmp_path / "chart.svg").read_text()  # 10 ms against 25


def trained(ours_right):
    entrants = [
        ("convserve", "", ours_right, 400),
        ("convserve", "plain install", ours_right, 300),
        ("EfficientNet-B0", "bf16", 910, 250),
        ("EfficientNet-B0", "int8", 899, 320),
        ("ViT-S", "bf16", 940, 80),
        ("ViT-S", "int8", 930, 100),
    ]
    same = {"engine": "openvino", "scored": 1000, "errors": 0}
    return [
        {"model": model, "variant": variant, "right": right, "rates": [rate * 5, rate, rate * 0.9], **same}
        for model, variant, right, rate in entrants
    ]


def test_the_trained_row_comes_first_and_names_the_fastest_rival_within_a_point(tmp_path):
    results = RESULTS | {TRAINED: record(data={"a": trained(920), "b": trained(921), "c": trained(951)})}
    assert [line.strip("| ").split(" | ")[1:] for line in tables(results)["summary"].splitlines()[2:5]] == [
        ["92.0% at 400.0/s", "93.0% at 100.0/s", "**4.00x**", "EfficientNet-B0, bf16: 91.0% at 250.0/s (**1.60x**)"],
        ["92.1% at 400.0/s", "93.0% at 100.0/s", "**4.00x**", "ViT-S, int8: 93.0% at 100.0/s (**4.00x**)"],
        ["95.1% at 400.0/s", "93.0% at 100.0/s", "**4.00x**", "None"],
    ]
    assert tables(results)["summary"].endswith(tables(RESULTS)["summary"])
    shown = at_their_best(trained_models(results)["a"][2:])
    assert [each.title for each in shown] == ["EfficientNet-B0, bf16", "ViT-S, int8"]
    draw_trained(trained_models(results), tmp_path / "chart.svg")
    assert (tmp_path / "chart.svg").read_text().count("ViT-S") == 3


@pytest.mark.real_data  # it needs wrk
def test_a_trained_model_is_scored_on_its_servers_answers_by_name(colours, tmp_path):
    images = colour_folders(tmp_path / "test", each=4)
    next((images / "red").iterdir()).rename(images / "blue" / "misfiled.png")
    contender = Contender("convserve", "", Entrant("convserve", colours, PLAIN_INSTALL), ["red", "green", "blue"])
    (result,) = race_trained([contender], images, tmp_path, 1, print)
    assert (result["right"], result["scored"], result["errors"], len(result["rates"])) == (11, 12, 0, 1)


def test_a_sweep_tunes_each_engine_that_contends_and_is_reused(tmp_path, monkeypatch):
    tried = []

    def try_out(self, peer, settings):
        tried.append((peer, settings["ENGINE"]))
        if settings["ENGINE"] == "openvino":
            return 100 + settings.get("BATCH", 0)
        return {"mosec": 50, "triton": 200 if settings.get("BATCH") == 4 else 90}[peer]

    monkeypatch.setattr(RowRunner, "try_out", try_out)
    for _ in range(2):
        winners = RowRunner("resnet18", None, None, print).tune(tmp_path / "sweeps.json")
        assert [(each["ENGINE"], each["BATCH"]) for each in winners.values()] == [("openvino", 8), ("onnxruntime", 4)]
        assert (len(tried), tried.count(("mosec", "onnxruntime"))) == (10, 1)


def test_both_decoders_are_given_the_same_work():
    formats = race_decoders(scene(640, 480))
    assert max(each["grey_levels_apart"] for each in formats) < 1
    rows = tables({DECODE: record(formats=formats)})[DECODE].splitlines()[2:]
    assert [row.split(", ")[:2] for row in rows] == [[f"| {name}", "640x480"] for name in FORMATS]


@pytest.mark.real_data  # it needs wrk
def test_wrk_counts_only_good_answers_and_the_server_is_stopped(colours, tmp_path):
    with running(Entrant("convserve", colours, PLAIN_INSTALL), tmp_path, plain("red")) as server:
        assert server.engine() == "onnxruntime fp32"
        assert top_answers(server, [plain("blue"), plain("red")], 2) == [2, 0]
        assert server.memory_mb() > 10
        half_bad = closed_loop(server, [plain("red"), b"no image"], connections=2, seconds=1)
        assert half_bad.errors == pytest.approx(half_bad.good_per_s, rel=0.25)
        assert half_bad.errors > 0
    with pytest.raises(ProcessLookupError):
        os.kill(server.group, 0)
