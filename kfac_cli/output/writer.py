"""Saves a command's arrays where its `output` says."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kfac_cli.errors import OutputError
from kfac_cli.model.arrays import Array, InMemory, LazyArray
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.model.tree import NotNumbers
from kfac_cli.numerics.precision import EPS, coarsest, float_type, result_type
from kfac_cli.options.groups import Writing
from kfac_cli.output.destination import STDOUT, Destination
from kfac_cli.output.earlier import Earlier, sort_out
from kfac_cli.report.remarks import Message, Remark
from kfac_cli.report.result import Result
from kfac_cli.spelling import option
from kfac_cli.text import some
from kfac_cli.version import __version__

# The most rows and columns of a result whose values the table shows.
MOST_SHOWN = 12
# A name, with either an Array that was worked out, or something stored that is only copied.
Items = Iterable[tuple[str, Array | LazyArray | NotNumbers]]


def destination_of(output: Writing) -> Destination | None:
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
    """Writes one command's result.

    It checks the destination when it is made, so that no work is spent on a doomed write.
    """

    def __init__(
        self,
        output: Writing,
        names: Sequence[str],
        inputs: Sequence[Snapshot],
        kept: Collection[str] = (),
        from_samples: bool = False,
        hold: bool = False,
    ) -> None:
        """Raise OutputError if the arrays `names`, made from `inputs`, could not be written.

        `kept` are those of `names` that are at the destination already, and stay as they are.
        A layer that is read from the destination keeps its derived arrays, unless the result is
        made `from_samples`, and so owes nothing to that layer. With `hold`, the result also gets
        the arrays and their attributes, whether or not they are written.
        """
        self.output = output
        self.hold = hold
        self.destination = destination_of(output)
        self.single = len(names) == 1
        # All the names below are as in the file, which `place` gives.
        self.names = [self.place(name) for name in names if name not in kept]
        self.kept = {self.place(name) for name in kept}
        self.protected: set[str] = set()  # the destination's arrays that are being read
        self.attributes: dict[str, dict[str, Any]] = {}  # a command may add to these
        if self.destination is None:
            return

        self.destination.check(self.names, _paths_read(inputs))
        if not from_samples:
            for snapshot in inputs:
                if self.destination.is_file(snapshot.address.path):
                    self.protected.update(entry.name for entry in snapshot.arrays)
        if not output.force:
            self._require_no_layer_replaced(self.destination)

    def require_inputs_kept(self) -> None:
        """Raise OutputError if the result would replace arrays that are being read.

        This is for a result that holds less than its inputs, such as their eigenvalues.
        """
        lost = self.protected.intersection(self.names)
        if self.destination and lost:
            raise OutputError(
                f"{self.destination.path} is also an input, and this result would take the place "
                f"of {some(sorted(lost))}. Write to another file or group."
            )

    def place(self, name: str) -> str:
        """Return the name in the file of the result's array `name`."""
        if self.destination is None:
            return name
        return self.destination.place(name, self.single)

    def save(self, result: Result, arrays: Mapping[str, Array]) -> Result:
        """Write `arrays`, and return `result` with a note on that and the small arrays' values."""
        return self.stream(replace(result, values=small_values(arrays)), arrays.items())

    def stream(self, result: Result, items: Items) -> Result:
        """Write `items` as they are made, and return `result` with a note on what was written.

        With no destination they are still made, since making them fills in the result's rows.
        """
        parameters = dict(result.parameters)
        arrays: dict[str, Array] = {}
        items = self._noted(items, result, arrays)
        remarks: list[Remark] = []
        if self.destination is None:
            for _ in items:
                pass
            if not self.hold:
                note = f"nothing was written. Add {option('output', 'FILE')} to save the result."
                remarks.append(Message("note", note))
        else:
            remarks = self._write(self.destination, items)
            parameters["output"] = self.output.output
        result = replace(result, parameters=parameters, remarks=[*result.remarks, *remarks])
        if not self.hold:
            return result
        return replace(result, arrays=arrays, attributes=self._attributes_by_name(arrays))

    def _noted(self, items: Items, result: Result, arrays: dict[str, Array]) -> Items:
        """Yield the `items` that are to be written, once each new one's origin is recorded.

        With `hold`, put all their values in `arrays`.
        """
        for name, item in items:
            place = self.place(name)
            if not isinstance(item, LazyArray | NotNumbers):
                self._record_origin(place, result)
                if self.hold:
                    arrays[name] = item
            elif self.hold and isinstance(item, LazyArray):
                arrays[name] = np.array(item.read())  # a copy, as it may be the caller's own
            if place not in self.kept:
                yield name, item

    def _attributes_by_name(self, names: Collection[str]) -> dict[str, dict[str, Any]]:
        """Return the attributes of the arrays `names` and of their groups, by those names."""
        by_name = {}
        for name in names:
            keys = name.split("/")
            for depth in range(len(keys) + 1):
                path = "/".join(keys[:depth])
                # A single array takes its group's place, and with it that group's attributes.
                is_displaced = path != name and self.place(path) == self.place(name)
                if self.place(path) in self.attributes and not is_displaced:
                    by_name[path] = self.attributes[self.place(path)]
        return by_name

    def _require_no_layer_replaced(self, destination: Destination) -> None:
        """Raise OutputError if new factors would remove the rest of a layer that kfac wrote."""
        replaced = sort_out(destination.datasets(), self.names, self.protected).replaced
        if replaced:
            raise OutputError(
                f"{destination.path} holds {some(replaced)}, of an earlier layer of this name. Add "
                f"{option('force', True)} to replace it."
            )

    def _write(self, destination: Destination, items: Items) -> list[Remark]:
        """Write `items`, and return the remarks on them and on what the file held before."""
        written: list[str] = []
        earlier = Earlier(replaced=[], out_of_date=[], others=[])

        def placed_items() -> Iterator[tuple[str, LazyArray | NotNumbers]]:
            for name, item in items:
                place = self.place(name)
                written.append(place)
                if isinstance(item, LazyArray | NotNumbers):
                    yield place, item
                else:
                    yield place, InMemory(item)

        def obsolete() -> list[str]:
            # Only after the last item is it known which layers could be worked out. Other writers
            # are waiting by then, so the file cannot change.
            nonlocal earlier
            earlier = sort_out(destination.datasets(), written, self.protected)
            return earlier.replaced

        destination.write(self.names, placed_items(), self.attributes, obsolete)

        target = "standard output" if destination.path == STDOUT else destination.path
        if destination.kind != "npy":
            target += f" ({some(written, 4)})"
        # The command that keeps an array knows best whether it is still right.
        out_of_date = [name for name in earlier.out_of_date if name not in self.kept]
        earlier = earlier._replace(out_of_date=out_of_date)
        return [Message("note", f"wrote {target}."), *earlier.remarks(destination.path)]

    def _record_origin(self, place: str, result: Result) -> None:
        """Give the array at `place` attributes for the command and the parameters that made it.

        One that it already has with another value stays, as `previous_<key>`.
        """
        origin: dict[str, Any] = {"command": result.command, "kfac_version": __version__}
        origin |= {key: value for key, value in result.parameters.items() if value is not None}
        attributes = self.attributes.setdefault(place, {})
        for key, value in origin.items():
            if isinstance(value, str):
                value = str(value)  # h5py refuses an enum, even one that is a string
            if key in attributes and not np.array_equal(attributes[key], value):
                attributes[f"previous_{key}"] = attributes[key]
            attributes[key] = value


def _paths_read(inputs: Sequence[Snapshot]) -> dict[str, bool]:
    """Return the paths of `inputs`, each with whether any of them is only a part of an array."""
    paths: dict[str, bool] = {}
    for snapshot in inputs:
        path = snapshot.address.path
        if path:
            paths[path] = paths.get(path, False) or snapshot.partial
    return paths


def small_values(arrays: Mapping[str, Array]) -> dict[str, list[list[float]]]:
    """Return the rows of each array that is small enough for a table. A vector is one row."""
    shown = {}
    for name, values in arrays.items():
        is_small = all(0 < length <= MOST_SHOWN for length in values.shape)
        if values.ndim <= 2 and is_small:
            shown[name] = np.atleast_2d(values).tolist()
    return shown


def widening(types: Iterable[tuple[str, str]]) -> list[Remark]:
    """Return a note on the precision to read the result with, if it is wider than its input.

    `types` has a pair (stored type, written type) for each array.
    """
    widened = [stored for stored, written in types if EPS[float_type(stored)] > EPS[written]]
    if not widened:
        return []
    precision = coarsest(widened)
    text = f"the result is wider than its input but still has {precision}'s rounding."
    return [Message("note", f"{text} Read it with {option('precision', precision)}.")]
