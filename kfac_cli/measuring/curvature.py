"""Which eigenvalues a layer has: those of G (x) A, or EK-FAC's corrected ones."""

from collections.abc import Iterator, Sequence

from kfac_cli.choices import Curvature, DampingMode
from kfac_cli.errors import InvalidParameterError
from kfac_cli.model.damping import Damping
from kfac_cli.model.layer import Entry, Layer
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.report.remarks import Message, Remark
from kfac_cli.sources.factors import Found
from kfac_cli.spelling import option
from kfac_cli.text import natural, some

FORMULAS = {
    DampingMode.FACTOR: "(G + L I) (x) (A + L I)",
    DampingMode.PI: "(G + sqrt(L)/pi I) (x) (A + pi sqrt(L) I)",
    DampingMode.EXACT: "G (x) A + L I",
}
FORMULA = "lam + L, with lam the corrected eigenvalues"
SPLIT = DampingMode.FACTOR, DampingMode.PI
WITHOUT_MODE = f"Leaving out {option('damping_mode')}"


def require_compatible(curvature: Curvature | None, mode: DampingMode | None) -> None:
    if curvature is Curvature.EKFAC and mode in SPLIT:
        raise InvalidParameterError(
            f"EK-FAC ({option('curvature', 'ekfac')}) adds the damping to each eigenvalue, so it "
            f"cannot go with {option('damping_mode', str(mode))}."
        )


def is_applied(block: Layer) -> bool:
    """Does its library divide by the corrected eigenvalues, plus a damping?"""
    return bool(block.corrected and block.library and block.is_layer and not block.schedule.lags)


def require_layers(curvature: Curvature | None, mode: DampingMode | None, layers: bool) -> None:
    """Refuse what only a whole layer has, in a report on single factors."""
    if layers:
        return
    if curvature is Curvature.EKFAC:
        given = option("curvature", str(curvature))
    elif mode in (DampingMode.PI, DampingMode.EXACT):
        given = option("damping_mode", str(mode))
    else:
        return
    raise InvalidParameterError(
        f"{given} applies to a whole layer, and not to its factors one by one. "
        f"Add {option('layers', True)}."
    )


def is_corrected(block: Layer, curvature: Curvature | None, mode: DampingMode | None) -> bool:
    """Does `block` go by its corrected eigenvalues, and not by those of G (x) A?

    With no `curvature` given, it does if it has no covariances, or if its library applies them
    and `mode` does not share the damping between two factors. A `mode` that cannot go with the
    answer is an error.
    """
    if not block.corrected:
        return False
    if curvature is not None:
        corrected = curvature is Curvature.EKFAC
    elif block.is_layer and not block.sides:
        corrected = True
    else:
        corrected = is_applied(block) and mode not in SPLIT
    if corrected:
        require_compatible(Curvature.EKFAC, mode)
    return corrected


def scale_problem(block: Layer, damping: Damping | None) -> str:
    if not (block.unscaled and block.corrected and damping) or damping.relative:
        return ""
    return (
        f"{block.corrected.array.label}: its count, num_lambda_processed, is missing, so its scale "
        f"is unknown. Restore that, or give {option('relative_damping')}."
    )


def corrected_layers(
    found: Found, curvature: Curvature | None, mode: DampingMode | None, damping: Damping | None
) -> tuple[Found, dict[Entry, Layer], list[Remark]]:
    """`found` less the layers that go by corrected eigenvalues, and those by their array."""
    held = {e: b for e, b in found.derived.items() if e is b.corrected}
    chosen = {e: b for e, b in held.items() if is_corrected(b, curvature, mode)}
    kronecker = [pair for pair in found.layers if pair.corrected not in chosen]
    remarks = list(unavailable(found, curvature))
    for entry, block in list(chosen.items()):
        if problem := scale_problem(block, damping):
            remarks.append(Message("error", problem))
            del chosen[entry]
    if curvature is None:
        remarks += other_curvature([b for e, b in held.items() if e not in chosen])
    if not (found.layers or chosen or remarks) and held:
        remarks.append(
            Message(
                "error",
                f"there is no layer G (x) A here. {option('curvature', 'ekfac')} takes an "
                "optimiser's second moments.",
            )
        )
    found = found._replace(layers=[] if curvature is Curvature.EKFAC else kronecker)
    return found, dict(sorted(chosen.items(), key=lambda x: natural(x[1].name))), remarks


def unavailable(found: Found, curvature: Curvature | None) -> Iterator[Remark]:
    """An error for the layers that lack what the `curvature` that was asked for is made of."""
    if curvature is Curvature.EKFAC:
        names = [x.name for x in found.layers if x.corrected not in found.derived]
        if not any(block.corrected for block in found.derived.values()):
            names = names or [factor.entry.name for factor in found.factors]
    else:
        blocks = dict.fromkeys(found.derived.values()) if curvature else {}
        names = [b.name for b in blocks if b.is_layer and b.corrected and not b.sides]
    if names:
        what = "corrected eigenvalues" if curvature is Curvature.EKFAC else "covariances"
        yield Message(
            "error", f"{some(names)}: no {what}, which {option('curvature', str(curvature))} needs."
        )


def other_curvature(blocks: Sequence[Layer], remedy: str = WITHOUT_MODE) -> list[Remark]:
    """Say which libraries apply something other than the factors of `blocks`."""
    libraries = {block.library.name for block in blocks if block.library and is_applied(block)}
    return [
        Message(
            "note",
            f"{name} would apply its corrected eigenvalues (EK-FAC), and not these. "
            f"{remedy} gives them.",
        )
        for name in sorted(libraries)
    ]


def on_relative(snapshots: Sequence[Snapshot], damping: Damping | None) -> list[Remark]:
    """Warns where a library's users mean something else by a damping."""
    libraries = {x.name for snapshot in snapshots for x in snapshot.libraries if x.relative}
    return [
        Message(
            "note",
            f"{name}'s own damping is relative to a layer's mean eigenvalue. For its default, "
            f"give {option('relative_damping', 0.1)}.",
        )
        for name in libraries
        if damping is not None and not damping.relative
    ]
