"""What earlier runs have left in an HDF5 file that a result is being added to."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from kfac_cli.report.remarks import Message, Remark
from kfac_cli.sources.layouts.plain import layer_role
from kfac_cli.text import natural, some


class Earlier(NamedTuple):
    """The datasets that the result does not replace by name."""

    # kfac's own arrays in a layer whose A and G are both written anew. They go with the old ones.
    replaced: list[str]
    # Derived arrays that stay, though a factor of their layer is written anew.
    out_of_date: list[str]
    # The rest of what kfac wrote there.
    others: list[str]

    def remarks(self, path: str) -> list[Remark]:
        """Return what is to be said once the result has been written to `path`."""
        said = list[Remark]()
        if self.replaced:
            text = f"removed {some(self.replaced)} from {path}, with the rest of the earlier layer."
            said.append(Message("note", text))
        if self.out_of_date:
            text = f"{some(self.out_of_date)} in {path}: now out of date, as their factors are new."
            said.append(Message("warning", f"{text} Derive them anew."))
        if self.others:
            text = f"{path} also holds {some(self.others)}, from an earlier run."
            said.append(Message("note", text))
        return said


def sort_out(
    held: Mapping[str, bool], written: Sequence[str], protected: Collection[str]
) -> Earlier:
    """Decide what becomes of the datasets `held`, each with whether kfac wrote it.

    `written` are the names of the result. Those that are `protected` are never removed.
    """
    new_sides: dict[tuple[str, str], set[str]] = {}
    for name in written:
        if (place := layer_role(name)) and place.side:
            new_sides.setdefault(place.layer, set()).add(place.side)
    earlier = Earlier([], [], [])
    for name in sorted(held.keys() - set(written), key=natural):
        place = layer_role(name)
        sides = new_sides.get(place.layer, set()) if place else set()
        if len(sides) == 2 and held[name] and name not in protected:
            earlier.replaced.append(name)
        elif sides and place and not place.side:
            earlier.out_of_date.append(name)
        elif held[name] and name not in protected:
            earlier.others.append(name)
    return earlier
