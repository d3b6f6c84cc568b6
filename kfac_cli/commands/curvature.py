"""Which eigenvalues a layer has: those of G (x) A, or EK-FAC's corrected ones."""

from collections.abc import Iterator, Sequence

from kfac_cli.choices import Curvature, DampingMode
from kfac_cli.commands.selection import Found
from kfac_cli.core.spectra.relative import Relative
from kfac_cli.errors import InvalidParameterError
from kfac_cli.model.blocks import Block, Entry
from kfac_cli.model.result import Remark, Said
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.spelling import option
from kfac_cli.text import natural, some

FORMULA = "lam + L, with lam the corrected eigenvalues"
SPLIT = DampingMode.FACTOR, DampingMode.PI


def require_compatible(curvature: Curvature | None, mode: DampingMode | None) -> None:
    if curvature is Curvature.EKFAC and mode in SPLIT:
        raise InvalidParameterError(
            f"{option('curvature', 'ekfac')} adds the damping to each eigenvalue, so it cannot go "
            f"with {option('damping_mode', str(mode))}."
        )


def is_applied(block: Block) -> bool:
    """Does its library divide by the corrected eigenvalues, plus a damping?"""
    return bool(block.corrected and block.library and block.is_layer and not block.upkeep.lags)


def is_corrected(block: Block, curvature: Curvature | None, prefer_applied: bool = False) -> bool:
    """Is `block` to go by its corrected eigenvalues? By default, only if it has no others."""
    if not block.corrected or curvature is not None:
        return bool(block.corrected) and curvature is Curvature.EKFAC
    return (block.is_layer and not block.sides) or (prefer_applied and is_applied(block))


def scale_problem(block: Block, damping: float | None) -> str:
    if not (block.unscaled and block.corrected and damping) or isinstance(damping, Relative):
        return ""
    return (
        f"{block.corrected.array.label}: its count, num_lambda_processed, is missing, so its scale "
        f"is unknown. Restore that, or give {option('relative_damping')}."
    )


def corrected_layers(
    found: Found, curvature: Curvature | None, damping: float | None
) -> tuple[Found, dict[Entry, Block], list[Remark]]:
    """`found` less the layers that go by corrected eigenvalues, and those by their array."""
    held = {e: b for e, b in found.derived.items() if e is b.corrected}
    chosen = {e: b for e, b in held.items() if is_corrected(b, curvature)}
    remarks = list(unavailable(found, curvature))
    for entry, block in list(chosen.items()):
        if problem := scale_problem(block, damping):
            remarks.append(Said("error", problem))
            del chosen[entry]
    if curvature is None:
        remarks += other_curvature([b for e, b in held.items() if e not in chosen])
    if not (found.layers or chosen or remarks) and held:
        remarks.append(
            Said(
                "error",
                f"there is no layer G (x) A here. {option('curvature', 'ekfac')} takes an "
                "optimiser's second moments.",
            )
        )
    found = found._replace(layers=[]) if curvature is Curvature.EKFAC else found
    return found, dict(sorted(chosen.items(), key=lambda x: natural(x[1].name))), remarks


def unavailable(found: Found, curvature: Curvature | None) -> Iterator[Remark]:
    """An error for the layers that lack what the `curvature` that was asked for is made of."""
    if curvature is Curvature.EKFAC:
        names = [x.name for x in found.layers if x.a.block.corrected not in found.derived]
        if not any(block.corrected for block in found.derived.values()):
            names = names or [factor.entry.name for factor in found.factors]
    else:
        blocks = dict.fromkeys(found.derived.values()) if curvature else {}
        names = [b.name for b in blocks if b.is_layer and b.corrected and not b.sides]
    if names:
        what = "corrected eigenvalues" if curvature is Curvature.EKFAC else "covariances"
        yield Said(
            "error", f"{some(names)}: no {what}, which {option('curvature', str(curvature))} needs."
        )


def other_curvature(blocks: Sequence[Block]) -> list[Remark]:
    libraries = {block.library.name for block in blocks if block.library and is_applied(block)}
    return [
        Said(
            "note",
            f"{name} would apply its corrected eigenvalues (EK-FAC), and not these. "
            f"{option('curvature', 'ekfac')} gives them, for each layer.",
        )
        for name in sorted(libraries)
    ]


def on_relative(snapshots: Sequence[Snapshot], damping: float | None) -> list[Remark]:
    """Warns where a library's users mean something else by a damping."""
    libraries = {x.name for snapshot in snapshots for x in snapshot.libraries if x.relative}
    return [
        Said(
            "note",
            f"{name}'s own damping is relative to a layer's mean eigenvalue. For its default, "
            f"give {option('relative_damping', 0.1)}.",
        )
        for name in libraries
        if damping is not None and not isinstance(damping, Relative)
    ]
