"""From raw results to the tables of README.md and docs/performance.md."""

import re
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.serving.rows import DECODE, PLAIN_INSTALL, RIVALS, ROWS, TRAINED, Row, spelled
from convserve.decisions.intervals import wilson

Results = dict[str, Any]  # a row's name, TRAINED or DECODE -> what the race stored for it


@dataclass
class Standing:
    """One entrant's rounds."""

    row: Row
    raw: dict[str, Any]
    reference_top1: float | None  # the network's, in float32 on onnxruntime

    def values(self, key: str = "value") -> list[Any]:
        return [figures[key] for figures in self.raw["rounds"]]

    def median(self, key: str = "value") -> float:
        return float(statistics.median(self.values(key)))

    @property
    def title(self) -> str:
        return self.row.title + (f", from a {self.raw['source']}" if len(self.row.sources) > 1 else "")

    @property
    def speed(self) -> float:
        return self.row.speed(self.median())

    @property
    def figure(self) -> str:
        return _number(self.median()) + (" ms" if self.row.measure == "latency" else "/s")

    @property
    def engine(self) -> str:
        """convserve chooses at each start, so the rounds may differ."""
        return " or ".join(sorted(set(self.values("engine"))))

    @property
    def kept(self) -> str:
        return f"{self.raw['top1'] / self.reference_top1:.1%}" if self.reference_top1 and "top1" in self.raw else ""


@dataclass
class Comparison:
    """convserve at its defaults and as the plain install, and the best peer on either engine."""

    defaults: Standing
    plain_install: Standing
    peer: Standing


@dataclass
class TrainedModel:
    """An entrant of the row from images to answers."""

    model: str
    variant: str
    engine: str
    right: int
    scored: int
    rates: list[float]
    errors: int

    @property
    def title(self) -> str:
        return f"{self.model}, {self.variant}" if self.variant else self.model

    @property
    def top1(self) -> float:
        return self.right / self.scored

    @property
    def interval(self) -> tuple[float, float]:
        low, high = wilson(self.top1, self.scored)
        return float(low), float(high)

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)

    @property
    def figures(self) -> str:
        return f"{self.top1:.1%} at {_number(self.rate)}/s"


def trained_models(results: Results) -> dict[str, list[TrainedModel]]:
    """For each data set: convserve at its defaults, then as the plain install, then the rivals."""
    stored = results[TRAINED]["data"] if TRAINED in results else {}
    return {name: [TrainedModel(**raw) for raw in entrants] for name, entrants in stored.items()}


def fastest_within_a_point(models: Iterable[TrainedModel], of: TrainedModel) -> TrainedModel | None:
    """Or above it. All were scored on the same images."""
    close = (each for each in models if 100 * (of.right - each.right) <= of.scored)
    return max(close, key=lambda each: each.rate, default=None)


def at_their_best(rivals: Sequence[TrainedModel]) -> list[TrainedModel]:
    """Each network at its faster precision, unless that costs it over a point."""
    networks = [
        [each for each in rivals if each.model == name] for name in dict.fromkeys(each.model for each in rivals)
    ]
    return [best for both in networks if (best := fastest_within_a_point(both, max(both, key=lambda each: each.right)))]


def comparisons(results: Results) -> list[Comparison]:
    found = []
    for standings in _standings(results):
        best = max((each for each in standings if each.raw["server"] != "convserve"), key=lambda each: each.speed)
        for source in best.row.sources:
            ours = [each for each in standings if each.raw["server"] == "convserve" and each.raw["source"] == source]
            defaults, plain_install = sorted(ours, key=lambda each: each.raw["settings"] == PLAIN_INSTALL)
            found.append(Comparison(defaults, plain_install, best))
    return found


def tables(results: Results) -> dict[str, str]:
    """Markdown, by the name of its place in a page."""
    summary = ("Workload", "convserve", "Best peer", "Ratio", "Plain install", "Top-1 kept: ours, peer's")
    details = (
        *("Workload", "Server", "Engine", "Median", "Spread", "Errors", "Top-1", "Kept"),
        *("Idle MB", "Loaded MB", "Ready s", "Settings"),
    )
    decoding = ("File", "Usual Pillow", "convserve", "Ratio", "Mean difference, grey levels")
    conditions = {
        f"- {each['hardware']}, on {each['date']}, with {spelled(each['versions'])}." for each in results.values()
    }
    trained = trained_models(results)
    headline = ("From images to answers", "convserve", "ViT-S through NNCF", "Ratio", "Fastest rival within a point")
    every_model = ("Data", "Model", "Engine", "Top-1", "95% interval", "Median", "Spread", "Errors")
    first = table(headline, (_headline_row(*pair) for pair in trained.items())) + "\n\n" if trained else ""
    return {
        "summary": first + table(summary, map(_summary_row, comparisons(results))),
        TRAINED: table(every_model, (_trained_row(name, each) for name, models in trained.items() for each in models)),
        "details": table(details, (_detail_row(each) for standings in _standings(results) for each in standings)),
        DECODE: table(decoding, map(_decoding_row, results[DECODE]["formats"] if DECODE in results else ())),
        "conditions": "\n".join(sorted(conditions)),
    }


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def rewrite(page: Path, texts: dict[str, str]) -> None:
    """Put each text between `<!-- name -->` and `<!-- /name -->`."""
    content = page.read_text()
    for name, text in texts.items():
        before, _, after = re.split(f"<!-- /?{name} -->", content)
        content = f"{before}<!-- {name} -->\n{text}\n<!-- /{name} -->{after}"
    page.write_text(content)


def _standings(results: Results) -> list[list[Standing]]:
    found = []
    for name, row in ROWS.items():
        if name in results:
            plain = results[row.network]["entrants"] if row.network in results else ()
            reference = next((raw["top1"] for raw in plain if raw["settings"] == PLAIN_INSTALL), None)
            found.append([Standing(row, raw, reference) for raw in results[name]["entrants"]])
    return found


def _headline_row(data_set: str, models: list[TrainedModel]) -> list[str]:
    ours, _, *rivals = models
    (vit,) = (each for each in rivals if (each.model, each.variant) == (RIVALS["vit"].title, "int8"))
    close = fastest_within_a_point(rivals, ours)
    return [
        f"{data_set}, top-1 of {ours.scored:,}",
        ours.figures,
        vit.figures,
        f"**{ours.rate / vit.rate:.2f}x**",
        f"{close.title}: {close.figures} (**{ours.rate / close.rate:.2f}x**)" if close else "None",
    ]


def _trained_row(data_set: str, model: TrainedModel) -> list[str]:
    return [
        data_set,
        model.title,
        model.engine,
        f"{model.top1:.1%}",
        "{:.1%} to {:.1%}".format(*model.interval),
        f"{_number(model.rate)}/s",
        f"{_number(min(model.rates))} to {_number(max(model.rates))}",
        str(model.errors),
    ]


def _summary_row(comparison: Comparison) -> list[str]:
    ours, plain_install, peer = comparison.defaults, comparison.plain_install, comparison.peer
    return [
        ours.title,
        ours.figure,
        f"{peer.figure} ({peer.raw['server']}, {peer.engine})",
        f"**{ours.median() / peer.median():.2f}x**" + (" the latency" if ours.row.measure == "latency" else ""),
        f"{plain_install.figure} ({plain_install.median() / peer.median():.2f}x)",
        f"{ours.kept}, {peer.kept}" if ours.kept else "",
    ]


def _detail_row(standing: Standing) -> list[str]:
    raw, values = standing.raw, standing.values()
    return [
        standing.title,
        raw["server"],
        standing.engine,
        standing.figure,
        f"{_number(min(values))} to {_number(max(values))}",
        f"{sum(standing.values('errors')):.0f}",
        f"{raw['top1']:.1%}" if "top1" in raw else "",
        standing.kept,
        f"{standing.median('idle_mb'):.0f}",
        f"{standing.median('loaded_mb'):.0f}",
        f"{standing.median('ready_s'):.1f}",
        spelled({name: value for name, value in raw["settings"].items() if name != "ENGINE"}) or "defaults",
    ]


def _decoding_row(raw: dict[str, Any]) -> list[str]:
    return [
        "{format}, {size[0]}x{size[1]}, {file_mb:.1f} MB".format(**raw),
        *(f"{raw[name]:.0f} ms" for name in ("pillow_ms", "convserve_ms")),
        f"**{raw['pillow_ms'] / raw['convserve_ms']:.1f}x**",
        f"{raw['grey_levels_apart']:.2f}",
    ]


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.1f}"
