"""A report as one HTML page. html_report.html lays it out."""

from pathlib import Path

from convserve.html import write_html
from convserve_loadtests.charts import charts
from convserve_loadtests.formatting import cautions, conditions, findings, headline, tables, went_wrong
from convserve_loadtests.load_test import Report


def write_page(report: Report, path: Path) -> None:
    write_html(
        path,
        Path(__file__).with_suffix(".html"),
        report=report,
        headline=headline(report),
        went_wrong=went_wrong(report),
        findings=findings(report),
        conditions=conditions(report),
        cautions=cautions(report),
        charts=charts(report),
        tables=tables(report),
    )
