"""Notices the derived arrays that one layer of a dump lacks, though the other layers have them."""

from dataclasses import replace

from kfac_cli.model.layer import Layer
from kfac_cli.sources.layouts.reader import CORRECTED
from kfac_cli.text import join


def with_absences(layers: list[Layer]) -> list[Layer]:
    """Return `layers`, each with `absent` naming the arrays that it lacks and some other has.

    The arrays in question are the eigenvectors `QA` and `QG`, and the corrected eigenvalues.
    """
    usual: set[str] = set()
    for layer in layers:
        usual.update(role for role, is_present in _presence(layer).items() if is_present)

    marked = []
    for layer in layers:
        lacking = [role for role, is_present in _presence(layer).items() if not is_present]
        absent = tuple(join(layer.name, role) for role in lacking if role in usual)
        marked.append(replace(layer, absent=absent))
    return marked


def _presence(layer: Layer) -> dict[str, bool]:
    """Return whether the layer has each of `QA`, `QG` and the corrected eigenvalues."""
    presence = {f"Q{axis.side}": axis.eigenvectors is not None for axis in layer.axes}
    presence[CORRECTED] = layer.corrected is not None
    return presence
