"""A report as one HTML page, which has no script and loads nothing."""

import html
from pathlib import Path

from convserve.files import replacing
from convserve.terminal import printable
from convserve_loadtests.charts import charts
from convserve_loadtests.formatting import Table, cautions, conditions, headline, tables
from convserve_loadtests.load_test import Report

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2330; background: #f4f5f7; margin: 0 auto; padding: 24px 16px;
       max-width: 1160px; }
h1 { font-size: 28px; line-height: 1.25; margin: 4px 0 8px; }
h2 { font-size: 16px; margin: 0 0 8px; }
p { margin: 12px 0; overflow-wrap: anywhere; }
.quiet, thead th { color: #566070; }
.caution { background: #fff4dc; border-left: 4px solid #e69f00; padding: 8px 12px; }
.verdict { color: white; background: #00735a; border-radius: 4px; padding: 2px 8px; margin-left: 8px; }
.verdict.failed { background: #b3380a; }
.charts { display: grid; gap: 16px; grid-template-columns: repeat(auto-fill, minmax(min(440px, 100%), 1fr)); }
.charts, .tables { margin-top: 16px; }
.tables { columns: 440px; column-gap: 16px; }
.tables section { break-inside: avoid; margin-bottom: 16px; }
section { background: white; border: 1px solid #dfe2e8; border-radius: 8px; padding: 16px; overflow-x: auto; }
svg { display: block; width: 100%; height: auto; }
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: 4px 0 4px 12px; text-align: right; font-weight: normal; }
th:first-child { padding-left: 0; text-align: left; }
tbody tr { border-top: 1px solid #e8eaee; }
</style>
"""
_METHOD = (
    "Latency counts from the time when a request was planned, and covers good answers and time-outs. Send lag is the "
    "part of it that passed before the request left. <q>Elsewhere</q> is HTTP handling, the network and the generator."
)


def write_page(report: Report, path: Path) -> None:
    verdict = ""
    if report.thresholds or report.slo:
        result = "passed" if report.passed else "failed"
        verdict = f'<span class="verdict {result}">{result}</span>'
    parts = [
        _HEAD,
        f"<title>Load test of {_text(report.url)}</title>",
        f'<p class="quiet">convserve load test{verdict}</p>',
        f"<h1>{_text(headline(report))}</h1>",
        f'<p class="quiet">{_text(conditions(report))}</p>',
        *(f'<p class="caution">{_text(caution)}</p>' for caution in cautions(report)),
        '<div class="charts">',
        *(f"<section><h2>{title}</h2>{svg}</section>" for title, svg in charts(report).items()),
        '</div><div class="tables">',
        *map(_table, tables(report)),
        f'</div><p class="quiet">{_METHOD}</p></html>',
    ]
    with replacing(path) as draft:
        draft.write_text("\n".join(parts), "utf-8")


def _table(table: Table) -> str:
    header = "".join(f"<th>{_text(name)}</th>" for name in table.header)
    rows = "".join(
        f'<tr><th scope="row">{_text(name)}</th>{"".join(f"<td>{_text(cell)}</td>" for cell in cells)}</tr>'
        for name, *cells in table.rows
    )
    return f"<section><h2>{_text(table.title)}</h2><table><thead><tr>{header}</thead><tbody>{rows}</table></section>"


def _text(text: str) -> str:
    return html.escape(printable(text))
