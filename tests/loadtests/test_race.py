import os

import pytest

from benchmarks.serving.charts import draw
from benchmarks.serving.markdown import comparisons, rewrite, tables
from benchmarks.serving.measures import closed_loop, top_answers
from benchmarks.serving.rows import PEERS, PLAIN, ROWS
from benchmarks.serving.servers import Entrant, running
from convserve import Classifier
from kit import plain


def record(row, values):
    """Three rounds for each entrant of `row`, whose medians are `values[server, file]` or else 30."""

    def rounds(median):
        return [{"value": median * factor, "ready_s": 1, "idle_mb": 9, "loaded_mb": 9} for factor in (5, 1, 0.9)]

    entrants = [
        {"server": server, "file": file, "settings": {}, "rounds": rounds(values.get((server, file), 30))}
        for server, file in ROWS[row].entrants()
    ]
    return {"entrants": entrants}


RESULTS = {
    "resnet50": record(
        "resnet50", {("convserve", "resnet50-fast"): 100, ("mosec", PLAIN): 40, ("triton", "resnet50-fast"): 80}
    ),
    "alone": record("alone", {("convserve", "resnet18-fast"): 10, ("fastapi", PLAIN): 25}),
}


def test_peers_run_the_plain_export_and_every_optimised_file():
    for row in ROWS.values():
        for file in {PLAIN, *row.files} - {row.network}:
            assert {(peer, file) for peer in PEERS} <= set(row.entrants())


def test_ratios_are_of_medians_against_the_best_peer_on_each_file():
    throughput, latency = tables(RESULTS)["summary"].splitlines()[2:]
    assert throughput == "| web: resnet50-fast | 100.0/s | 40.0/s (mosec) | **2.50x** | 80.0/s (triton) | **1.25x** |"
    assert latency.startswith("| alone: resnet18-fast | 10.0 ms | 25.0 ms (fastapi) | **0.40x** |")


def test_the_page_keeps_its_own_words(tmp_path):
    (tmp_path / "page.md").write_text("Before\n<!-- summary -->\nold\n<!-- /summary -->\nAfter\n")
    rewrite(tmp_path / "page.md", {"summary": "new"})
    assert (tmp_path / "page.md").read_text() == "Before\n<!-- summary -->\nnew\n<!-- /summary -->\nAfter\n"
    draw(comparisons(RESULTS), tmp_path / "chart.svg")
    assert "3.00x" in (tmp_path / "chart.svg").read_text()  # 10 ms against 30 on the same file


@pytest.mark.real_data  # it needs wrk
def test_wrk_counts_only_good_answers_and_the_server_is_stopped(colours, tmp_path):
    entrant = Entrant("convserve", colours, False, Classifier(colours).card.resize, {})
    with running(entrant, tmp_path, plain("red")) as server:
        assert top_answers(server, [plain("blue"), plain("red")], 2) == [2, 0]
        assert server.memory_mb() > 10
        half_bad = closed_loop(server, [plain("red"), b"no image"], connections=2, seconds=1)
        assert half_bad.errors == pytest.approx(half_bad.good_per_s, rel=0.25)
        assert half_bad.errors > 0
    with pytest.raises(ProcessLookupError):
        os.kill(server.group, 0)
