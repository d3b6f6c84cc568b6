"""Which eigenvalues a layer has: those of G (x) A, or EK-FAC's corrected ones."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from kfac_cli.choices import Curvature, DampingMode
from kfac_cli.errors import InvalidParameterError
from kfac_cli.model.damping import Damping
from kfac_cli.model.layer import Entry, Layer
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.options.damping import worded
from kfac_cli.report.remarks import Message, Remark
from kfac_cli.sources.factors import Found
from kfac_cli.spelling import option
from kfac_cli.text import natural, some

# The damped layer in each mode, and under EK-FAC.
FORMULAS = {
    DampingMode.FACTOR: "(G + L I) (x) (A + L I)",
    DampingMode.PI: "(G + sqrt(L)/pi I) (x) (A + pi sqrt(L) I)",
    DampingMode.EXACT: "G (x) A + L I",
}
FORMULA = "lam + L, with lam the corrected eigenvalues"
# The modes that damp A and G, and not their product.
SPLIT = DampingMode.FACTOR, DampingMode.PI
WITHOUT_MODE = f"Leaving out {option('damping_mode')}"


class ByCurvature(NamedTuple):
    """Layers, sorted by which eigenvalues stand for them."""

    kronecker: list[Layer]  # those of G (x) A
    corrected: dict[Entry, Layer]  # the corrected ones, which are the key
    remarks: list[Remark]


def require_compatible(curvature: Curvature | None, mode: DampingMode | None) -> None:
    """Refuse EK-FAC with a mode that damps two factors, since it inverts no factor."""
    if curvature is Curvature.EKFAC and mode in SPLIT:
        raise InvalidParameterError(
            f"EK-FAC ({option('curvature', 'ekfac')}) adds the damping to each eigenvalue, so it "
            f"cannot go with {option('damping_mode', str(mode))}."
        )


def is_applied(layer: Layer) -> bool:
    """Return whether the layer's library divides by its corrected eigenvalues, plus a damping."""
    if not (layer.corrected and layer.library):
        return False
    return layer.is_layer and not layer.schedule.lags


def is_corrected(layer: Layer, curvature: Curvature | None, mode: DampingMode | None) -> bool:
    """Return whether `layer` goes by its corrected eigenvalues, and not by those of G (x) A.

    With no `curvature` given, it does if it has no covariances, or if its library applies them
    and `mode` does not share the damping between two factors. A `mode` that cannot go with the
    answer is an error.
    """
    if not layer.corrected:
        return False
    if curvature is not None:
        corrected = curvature is Curvature.EKFAC
    elif layer.is_layer and not layer.sides:
        corrected = True
    else:
        corrected = is_applied(layer) and mode not in SPLIT
    if corrected:
        require_compatible(Curvature.EKFAC, mode)
    return corrected


def scale_problem(layer: Layer, damping: Damping | None) -> str:
    """Return why `damping` cannot be added to the layer's corrected eigenvalues, or "" if it can.

    An absolute damping means nothing beside a sum whose count is lost.
    """
    if not damping or damping.relative:
        return ""
    if not (layer.corrected and layer.unscaled):
        return ""
    return (
        f"{layer.corrected.array.label}: its count, num_lambda_processed, is missing, so its scale "
        f"is unknown. Restore that, or give {option('relative_damping')}."
    )


def corrected_layers(
    found: Found, curvature: Curvature | None, mode: DampingMode | None, damping: Damping | None
) -> ByCurvature:
    """Sort the layers in `found` as `is_corrected` says. Those that cannot be had get an error."""
    candidates = {
        entry: layer for entry, layer in found.derived.items() if entry is layer.corrected
    }
    wanted = {
        entry: layer for entry, layer in candidates.items() if is_corrected(layer, curvature, mode)
    }
    kronecker = []
    if curvature is not Curvature.EKFAC:
        kronecker = [layer for layer in found.layers if layer.corrected not in wanted]

    remarks = list(unavailable(found, curvature))
    usable = []
    for entry, layer in wanted.items():
        if problem := scale_problem(layer, damping):
            remarks.append(Message("error", problem))
        else:
            usable.append(entry)
    usable.sort(key=lambda entry: natural(wanted[entry].name))
    corrected = {entry: wanted[entry] for entry in usable}

    if curvature is None:
        unused = [layer for entry, layer in candidates.items() if entry not in corrected]
        remarks += other_curvature(unused)
    if candidates and not (found.layers or corrected or remarks):
        text = (
            f"there is no layer G (x) A here. {option('curvature', 'ekfac')} takes an "
            "optimiser's second moments."
        )
        remarks.append(Message("error", text))
    return ByCurvature(kronecker, corrected, remarks)


def unavailable(found: Found, curvature: Curvature | None) -> Iterator[Remark]:
    """Yield one error for the layers that lack what `curvature` is made of, if any do."""
    if curvature is None:
        return
    if curvature is Curvature.EKFAC:
        needed = "corrected eigenvalues"
        names = _without_corrected(found)
    else:
        needed = "covariances"
        names = _without_covariances(found)
    if names:
        given = option("curvature", str(curvature))
        yield Message("error", f"{some(names)}: no {needed}, which {given} needs.")


def _without_corrected(found: Found) -> list[str]:
    """Return the layers that lack corrected eigenvalues, or the factors if there is no layer."""
    names = [layer.name for layer in found.layers if layer.corrected not in found.derived]
    if names or any(layer.corrected for layer in found.derived.values()):
        return names
    return [factor.entry.name for factor in found.factors]


def _without_covariances(found: Found) -> list[str]:
    """Return the names of the K-FAC layers that have corrected eigenvalues, and no A or G."""
    layers = dict.fromkeys(found.derived.values())
    return [
        layer.name for layer in layers if layer.is_layer and layer.corrected and not layer.sides
    ]


def other_curvature(layers: Sequence[Layer], remedy: str = WITHOUT_MODE) -> list[Remark]:
    """Return a note for each library that would apply EK-FAC, and not the factors of `layers`.

    `remedy` is what the user can do to see EK-FAC's, worded as the subject of a sentence.
    """
    libraries = {layer.library.name for layer in layers if layer.library and is_applied(layer)}
    remarks: list[Remark] = []
    for name in sorted(libraries):
        text = f"{name} would apply its corrected eigenvalues (EK-FAC), and not these."
        remarks.append(Message("note", f"{text} {remedy} gives them."))
    return remarks


def on_relative(snapshots: Sequence[Snapshot], damping: Damping | None) -> list[Remark]:
    """Return a note for each library whose users mean a relative damping, if this is absolute."""
    if damping is None or damping.relative:
        return []
    libraries: set[str] = set()
    for snapshot in snapshots:
        libraries.update(library.name for library in snapshot.libraries if library.relative)
    remarks: list[Remark] = []
    for name in sorted(libraries):
        text = (
            f"{name}'s own damping is relative to a layer's mean eigenvalue. For its default, "
            f"give {option('relative_damping', 0.1)}."
        )
        remarks.append(Message("note", text))
    return remarks


def mode_formulas(modes: Iterable[DampingMode], damping: Damping) -> list[str]:
    """Return a line of a heading for each of `modes`, with the damped layer's formula."""
    return [f"damping mode {mode}: {FORMULAS[mode]}, L = {worded(damping)}" for mode in modes]
