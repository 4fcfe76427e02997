"""From raw results to the tables of docs/performance.md."""

import re
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.serving.rows import PEERS, PLAIN, ROWS

Results = dict[str, Any]  # row name -> what the race stored for it
UNITS = {"throughput": "/s", "slo": "/s", "latency": " ms"}


@dataclass
class Standing:
    """One entrant's rounds."""

    raw: dict[str, Any]

    def values(self, key: str = "value") -> list[float]:
        return [figures.get(key, 0) for figures in self.raw["rounds"]]

    def median(self, key: str = "value") -> float:
        return statistics.median(self.values(key))


@dataclass
class Comparison:
    """convserve on one file, against the best peer on the plain export and the best on that same file."""

    row: str
    ours: Standing
    plain: Standing
    same: Standing | None  # None where convserve's file is not optimised: `plain` then has the same weights

    @property
    def lower_is_better(self) -> bool:
        return ROWS[self.row].measure == "latency"

    @property
    def title(self) -> str:
        return f"{ROWS[self.row].title}: {self.ours.raw['file']}"

    def ratio(self, peer: Standing) -> float:
        return self.ours.median() / peer.median() if peer.median() else float("inf")


def comparisons(results: Results) -> list[Comparison]:
    found = []
    for name, record in results.items():
        standings = [Standing(raw) for raw in record["entrants"]]
        best = min if ROWS[name].measure == "latency" else max
        peers = [standing for standing in standings if standing.raw["server"] in PEERS]
        best_on = {
            file: best((peer for peer in peers if peer.raw["file"] == file), key=Standing.median)
            for file in {peer.raw["file"] for peer in peers}
        }
        ours = [standing for standing in standings if standing.raw["server"] not in PEERS]
        found += [Comparison(name, mine, best_on[PLAIN], best_on.get(mine.raw["file"])) for mine in ours]
    return found


def tables(results: Results) -> dict[str, str]:
    """Markdown, by the name of its place in the page."""
    summary = ("Workload: model", "convserve", "Best peer, plain export", "Ratio", "Best peer, our file", "Ratio")
    details = (
        *("Workload", "Server", "File", "Median", "Spread", "Errors", "Top-1"),
        *("Idle MB", "Loaded MB", "Ready s", "Settings"),
    )
    entrants = [(name, Standing(raw)) for name, record in results.items() for raw in record["entrants"]]
    return {
        "summary": _markdown(summary, map(_summary_row, comparisons(results))),
        "details": _markdown(details, (_detail_row(name, standing) for name, standing in entrants)),
    }


def rewrite(page: Path, texts: dict[str, str]) -> None:
    """Put each text between `<!-- name -->` and `<!-- /name -->`."""
    content = page.read_text()
    for name, text in texts.items():
        before, _, after = re.split(f"<!-- /?{name} -->", content)
        content = f"{before}<!-- {name} -->\n{text}\n<!-- /{name} -->{after}"
    page.write_text(content)


def _summary_row(comparison: Comparison) -> list[str]:
    unit = UNITS[ROWS[comparison.row].measure]
    cells = [comparison.title, _number(comparison.ours.median()) + unit]
    for peer in (comparison.plain, comparison.same):
        if peer is None:
            cells += ["", ""]
        else:
            cells += [f"{_number(peer.median())}{unit} ({peer.raw['server']})", f"**{comparison.ratio(peer):.2f}x**"]
    return cells


def _detail_row(name: str, standing: Standing) -> list[str]:
    row, raw, values = ROWS[name], standing.raw, standing.values()
    return [
        row.title,
        raw["server"],
        f"{row.network}, plain" if raw["file"] == PLAIN else raw["file"],
        _number(standing.median()) + UNITS[row.measure],
        f"{_number(min(values))} to {_number(max(values))}",
        "" if row.measure == "slo" else f"{sum(standing.values('errors')):.0f}",
        f"{raw['top1']:.1%}" if "top1" in raw else "",
        f"{standing.median('idle_mb'):.0f}",
        f"{standing.median('loaded_mb'):.0f}",
        f"{standing.median('ready_s'):.1f}",
        " ".join(f"{key.lower()}={value}" for key, value in raw["settings"].items()) or "defaults",
    ]


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.1f}"


def _markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))
