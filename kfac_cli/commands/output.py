"""Saves a command's results where `-o` says, and tells the report about it."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kfac_cli import __version__
from kfac_cli.arrays import Array, InMemory, LazyArray
from kfac_cli.core.precision import EPS, coarsest, float_type, result_type
from kfac_cli.io.destination import Destination, Items
from kfac_cli.io.source import Source
from kfac_cli.report import Report
from kfac_cli.text import some

# The largest result whose values the table shows.
SHOWN = 12


class Output(NamedTuple):
    target: str | None = None
    force: bool = False
    dtype: str | None = None

    def destination(self) -> Destination | None:
        return None if self.target is None else Destination.parse(self.target, self.force)

    def result_type(self, inputs: Iterable[LazyArray]) -> str:
        return self.dtype or result_type(array.dtype for array in inputs)


class Writer:
    """Checks the destination when it is made, so that no work is spent on a doomed write."""

    def __init__(
        self,
        output: Output,
        names: Sequence[str],
        sources: Iterable[Source],
        report: Report,
        kept: Collection[str] = (),
    ) -> None:
        """`kept` are those of `names` that are at the destination already, and stay as they are."""
        self.output, self.report, self.single = output, report, len(names) == 1
        self.destination = output.destination()
        self.attributes: dict[str, dict[str, Any]] = {}
        if self.destination:
            self.names = [self.place(name) for name in names if name not in kept]
            self.destination.check(self.names, [source.address.path for source in sources])

    def place(self, name: str) -> str:
        return self.destination.place(name, self.single) if self.destination else name

    def result(self, name: str, values: Array) -> tuple[str, LazyArray]:
        """An item for `stream`, marked with the parameters that made it."""
        given = {key: value for key, value in self.report.parameters.items() if value is not None}
        made = {"command": self.report.command, "kfac_version": __version__, **given}
        attributes = self.attributes.setdefault(self.place(name), {})
        for key, value in made.items():
            value = str(value) if isinstance(value, str) else value  # h5py refuses an enum
            if key in attributes and not np.array_equal(attributes[key], value):
                attributes[f"previous_{key}"] = attributes[key]
            attributes[key] = value
        return name, InMemory(values)

    def save(self, results: Mapping[str, Array]) -> None:
        for name, values in results.items():
            show_values(self.report, name, values)
        self.stream(self.result(name, values) for name, values in results.items())

    def stream(self, items: Items) -> None:
        """Write the items as they are made. Without `-o` they are still made, for the report."""
        if self.destination is None:
            for _ in items:
                pass
            self.report.notes.append("nothing was written. Add -o FILE to save the result.")
            return
        placed = ((self.place(name), array) for name, array in items)
        self.destination.write(self.names, placed, self.attributes)
        self.report.parameters["output"] = self.output.target
        where = "standard output" if self.destination.path == "-" else self.destination.path
        inside = "" if self.destination.kind == "npy" else f" ({some(self.names, 4)})"
        self.report.notes.append(f"wrote {where}{inside}.")


def show_values(report: Report, name: str, values: Array) -> None:
    if values.ndim <= 2 and values.size > 0 and max(values.shape, default=1) <= SHOWN:
        report.values[name] = np.atleast_2d(values).tolist()


def note_widening(report: Report, widened: Iterable[tuple[str, str]]) -> None:
    """Given (stored, written) types, name the `--precision` for a factor that was widened."""
    stored = [old for old, new in widened if EPS[float_type(old)] > EPS[new]]
    if stored:
        report.notes.append(
            f"the result is wider than its input but still has {coarsest(stored)}'s rounding. "
            f"Read it with --precision {coarsest(stored)}."
        )
