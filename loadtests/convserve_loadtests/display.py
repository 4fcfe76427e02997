"""A report on the terminal."""

import rich.table

from convserve.terminal import console, printable
from convserve_loadtests.formatting import conditions, findings, headline, tables, went_wrong
from convserve_loadtests.load_test import Report


def show(report: Report) -> None:
    out = console()
    out.print(headline(report), style="bold red" if went_wrong(report) else "bold")
    for finding in findings(report):
        out.print(printable(finding))
    out.print(printable(conditions(report)))
    for title, figures in tables(report).items():
        columns = (rich.table.Column(name, justify="right") for name in figures.headings[1:])
        table = rich.table.Table(title, *columns, box=None, pad_edge=False)
        for row in figures.rows:
            table.add_row(*map(printable, row))
        out.print()
        out.print(table)
