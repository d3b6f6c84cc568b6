"""What earlier runs have left in an HDF5 file that a result is being added to."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from kfac_cli.report.remarks import Message, Remark
from kfac_cli.sources.layouts.plain import LayerKey, layer_role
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
        remarks: list[Remark] = []
        if self.replaced:
            text = f"removed {some(self.replaced)} from {path}, with the rest of the earlier layer."
            remarks.append(Message("note", text))
        if self.out_of_date:
            text = f"the new factors leave {some(self.out_of_date)} in {path} out of date."
            remarks.append(Message("warning", f"{text} Derive each anew."))
        if self.others:
            text = f"{path} also holds {some(self.others)}, from an earlier run."
            remarks.append(Message("note", text))
        return remarks


def sort_out(
    datasets: Mapping[str, bool], written: Sequence[str], protected: Collection[str]
) -> Earlier:
    """Return what becomes of a file's `datasets`, each given with whether kfac wrote it.

    `written` are the names of the result. Those that are `protected` are never removed.
    """
    new_sides = _sides_by_layer(written)
    earlier = Earlier(replaced=[], out_of_date=[], others=[])
    for name in sorted(datasets.keys() - set(written), key=natural):
        role = layer_role(name)
        sides = new_sides.get(role.layer, set()) if role else set()
        is_derived = role is not None and role.side is None
        is_removable = datasets[name] and name not in protected
        if is_removable and sides == {"A", "G"}:
            earlier.replaced.append(name)
        elif is_derived and sides:
            earlier.out_of_date.append(name)
        elif is_removable:
            earlier.others.append(name)
    return earlier


def _sides_by_layer(names: Sequence[str]) -> dict[LayerKey, set[str]]:
    """Return which of "A" and "G" each layer has among `names`."""
    sides: dict[LayerKey, set[str]] = {}
    for name in names:
        role = layer_role(name)
        if role and role.side:
            sides.setdefault(role.layer, set()).add(role.side)
    return sides
