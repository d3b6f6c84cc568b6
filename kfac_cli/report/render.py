"""Turns a Report into each output format. Names stay text in all of them."""

from typing import TextIO

from kfac_cli.choices import Format
from kfac_cli.report import data
from kfac_cli.report.content import Report

DATA_FORMATS = {
    Format.JSON: data.as_json,
    Format.CSV: data.as_csv,
    Format.MARKDOWN: data.as_markdown,
}


def render(
    report: Report, format: Format, field: str | None, stream: TextIO, show_skipped: bool
) -> None:
    """Write `report` to `stream` in `format`, or only the column `field` if that is given.

    `show_skipped` makes the table list what was found and not judged.
    """
    # The table and the XML are imported only on use: Rich alone is a tenth of a short run.
    if field is not None:
        stream.write(data.as_field(report, field))
    elif format is Format.TABLE:
        from kfac_cli.report.table import write_table

        write_table(report, stream, show_skipped)
    elif format in (Format.JUNIT, Format.GITHUB):
        from kfac_cli.report import ci

        stream.write(ci.junit(report) if format is Format.JUNIT else ci.github(report))
    else:
        stream.write(DATA_FORMATS[format](report))
