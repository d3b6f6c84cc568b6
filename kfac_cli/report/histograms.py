"""Draws each spectrum as one line of bars."""

import math
from collections.abc import Sequence

from rich.cells import cell_len

from kfac_cli.report.content import Histogram
from kfac_cli.report.terminal import Page
from kfac_cli.text import plain

# From an empty bin to the fullest.
UNICODE_BARS = " ▁▂▃▄▅▆▇█"
ASCII_BARS = " .:-=+*#@"
SHARE_TITLE = "  under floor"
# What a line holds other than its name and its bars: the share, two rules, and spaces.
MARGINS = len(SHARE_TITLE) + 5


def write_histograms(page: Page, histograms: Sequence[Histogram]) -> None:
    """Write one or more `histograms`, which all have the same bins, under one scale."""
    first = histograms[0]
    bins = len(first.counts)
    room_for_names = max(0, page.width - bins - MARGINS)
    longest_name = max(cell_len(plain(histogram.name)) for histogram in histograms)
    indent = min(room_for_names, longest_name) + 1
    low = f"1e{first.low}"
    high = f"1e{first.high}".rjust(bins + 2 - len(low))
    page.line()
    page.line(("histogram of log10(eigenvalue)", "bold"))
    page.line((" " * indent + low + high + SHARE_TITLE, "dim"))
    for histogram in histograms:
        name = plain(histogram.name)
        if cell_len(name) >= indent:
            page.line(name)
            name = ""
        label = name + " " * (indent - cell_len(name))
        bars = _bars(histogram.counts, UNICODE_BARS if page.unicode else ASCII_BARS)
        share = f"{100 * histogram.unresolved:.3g}%".rjust(len(SHARE_TITLE))
        page.line(label, ("|", "dim"), bars, ("|", "dim"), share)


def _bars(counts: Sequence[int], levels: str) -> str:
    """Return a character for each count. They are rounded up, so only an empty bin is blank."""
    tallest = max(1, *counts)
    top = len(levels) - 1
    return "".join(levels[math.ceil(top * count / tallest)] for count in counts)
