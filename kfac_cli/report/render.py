"""Turns a Report into each output format. Names stay text in all of them."""

from typing import TextIO

from kfac_cli.choices import Format
from kfac_cli.report.content import Report


def render(
    report: Report, format: Format, field: str | None, stream: TextIO, show_skipped: bool
) -> None:
    """Each renderer is imported only when it is used: Rich alone is a tenth of a short run."""
    if format is Format.TABLE and field is None:
        from kfac_cli.report.table import write_table

        write_table(report, stream, show_skipped)
    elif format in (Format.JUNIT, Format.GITHUB) and field is None:
        from kfac_cli.report import ci

        stream.write(ci.junit(report) if format is Format.JUNIT else ci.github(report))
    else:
        from kfac_cli.report import data

        writers = {
            Format.JSON: data.as_json,
            Format.CSV: data.as_csv,
            Format.MARKDOWN: data.as_markdown,
        }
        stream.write(writers[format](report) if field is None else data.as_field(report, field))
