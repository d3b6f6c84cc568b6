"""Saves a command's arrays where its `output` says."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from kfac_cli.errors import OutputError
from kfac_cli.model.arrays import Array, InMemory, LazyArray
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.model.tree import NotNumbers
from kfac_cli.numerics.precision import EPS, coarsest, float_type, result_type
from kfac_cli.options.groups import Writing
from kfac_cli.output.destination import Destination
from kfac_cli.output.earlier import Earlier, sort_out
from kfac_cli.report.remarks import Message, Remark
from kfac_cli.report.result import Result
from kfac_cli.spelling import option
from kfac_cli.text import some
from kfac_cli.version import __version__

# The largest result whose values the table shows.
SHOWN = 12
# An array that was worked out, or something that is only copied.
Items = Iterable[tuple[str, Array | LazyArray | NotNumbers]]


class Output(NamedTuple):
    output: str | None = None
    force: bool = False
    dtype: str | None = None

    def destination(self) -> Destination | None:
        return None if self.output is None else Destination.parse(self.output, self.force)

    def result_type(self, inputs: Iterable[LazyArray]) -> str:
        return self.dtype or result_type(array.dtype for array in inputs)


def destination_of(output: Writing | Output) -> Destination | None:
    """Return where the options `output` say to write, or None if they name no file."""
    if output.output is None:
        return None
    return Destination.parse(output.output, output.force)


def written_type(output: Writing, inputs: Iterable[LazyArray]) -> str:
    """Return the type that was asked for, or else the type of a result made from `inputs`."""
    if output.dtype is not None:
        return str(output.dtype)
    return result_type(array.dtype for array in inputs)


class Writer:
    """Checks the destination when it is made, so that no work is spent on a doomed write."""

    def __init__(
        self,
        output: Writing | Output,
        names: Sequence[str],
        inputs: Sequence[Snapshot],
        kept: Collection[str] = (),
        from_samples: bool = False,
    ) -> None:
        """`kept` are those of `names` that are at the destination already, and stay as they are.

        A layer that is read from the destination keeps its derived arrays, unless the result is
        made `from_samples`, and so owes nothing to that layer.
        """
        self.output = output
        self.single = len(names) == 1
        self.destination = destination_of(output)
        self.attributes: dict[str, dict[str, Any]] = {}
        self.protected = set[str]()
        self.kept = {self.place(name) for name in kept}
        if self.destination:
            self.names = [self.place(name) for name in names if name not in kept]
            paths = {x.address.path: x.partial for x in sorted(inputs, key=lambda x: x.partial)}
            self.destination.check(self.names, {path: x for path, x in paths.items() if path})
            for snapshot in () if from_samples else inputs:
                if self.destination.is_file(snapshot.address.path):
                    self.protected |= {entry.name for entry in snapshot.arrays}
            if not output.force:
                self._require_nothing_replaced(self.destination)

    def _require_nothing_replaced(self, to: Destination) -> None:
        if replaced := sort_out(to.datasets(), self.names, self.protected).replaced:
            raise OutputError(
                f"{to.path} holds {some(replaced)}, of an earlier layer of this name. Add "
                f"{option('force', True)} to replace it."
            )

    def require_inputs_kept(self) -> None:
        """Refuse to replace arrays that are being read, for a result that holds less than they."""
        if self.destination and (lost := self.protected.intersection(self.names)):
            raise OutputError(
                f"{self.destination.path} is also an input, and this result would take the place "
                f"of {some(sorted(lost))}. Write to another file or group."
            )

    def place(self, name: str) -> str:
        return self.destination.place(name, self.single) if self.destination else name

    def save(self, result: Result, arrays: Mapping[str, Array]) -> Result:
        return self.stream(replace(result, values=small_values(arrays)), arrays.items())

    def stream(self, result: Result, items: Items) -> Result:
        """Write the items as they are made, and give `result` with that said.

        With no destination they are still made, for the rows.
        """
        to, parameters = self.destination, dict(result.parameters)
        if to is None:
            for _ in items:
                pass
            note = f"nothing was written. Add {option('output', 'FILE')} to save the result."
            remarks: list[Remark] = [Message("note", note)]
        else:
            remarks = self._write(to, result, items)
            parameters["output"] = self.output.output
        return replace(result, parameters=parameters, remarks=[*result.remarks, *remarks])

    def _write(self, to: Destination, result: Result, items: Items) -> list[Remark]:
        written: list[str] = []
        earlier = Earlier([], [], [])

        def obsolete() -> list[str]:
            # Only now is it known which layers could be worked out, and other writers are waiting.
            nonlocal earlier
            earlier = sort_out(to.datasets(), written, self.protected)
            return earlier.replaced

        to.write(self.names, self._placed(result, items, written), self.attributes, obsolete)
        inside = "" if to.kind == "npy" else f" ({some(written, 4)})"
        note = f"wrote {'standard output' if to.path == '-' else to.path}{inside}."
        # The command that keeps an array knows best whether it is still right.
        unsaid = [name for name in earlier.out_of_date if name not in self.kept]
        earlier = earlier._replace(out_of_date=unsaid)
        return [Message("note", note), *earlier.remarks(to.path)]

    def _placed(
        self, result: Result, items: Items, written: list[str]
    ) -> Iterator[tuple[str, LazyArray | NotNumbers]]:
        """What was worked out is marked with the parameters that made it."""
        given = {key: value for key, value in result.parameters.items() if value is not None}
        made = {"command": result.command, "kfac_version": __version__, **given}
        for name, item in items:
            written.append(self.place(name))
            if isinstance(item, LazyArray | NotNumbers):
                yield self.place(name), item
                continue
            attributes = self.attributes.setdefault(self.place(name), {})
            for key, value in made.items():
                value = str(value) if isinstance(value, str) else value  # h5py refuses an enum
                if key in attributes and not np.array_equal(attributes[key], value):
                    attributes[f"previous_{key}"] = attributes[key]
                attributes[key] = value
            yield self.place(name), InMemory(item)


def small_values(arrays: Mapping[str, Array]) -> dict[str, list[list[float]]]:
    return {
        name: np.atleast_2d(values).tolist()
        for name, values in arrays.items()
        if values.ndim <= 2 and values.size > 0 and max(values.shape, default=1) <= SHOWN
    }


def widening(types: Iterable[tuple[str, str]]) -> list[Remark]:
    """Given (stored, written) types, name the precision to read a widened factor with."""
    if not (stored := [old for old, new in types if EPS[float_type(old)] > EPS[new]]):
        return []
    text = f"the result is wider than its input but still has {coarsest(stored)}'s rounding."
    return [Message("note", f"{text} Read it with {option('precision', coarsest(stored))}.")]
