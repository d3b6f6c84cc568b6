"""The commands that make new arrays from factors."""

from typing import Annotated

from typer import Argument, Option

from kfac_cli.choices import DampingMode
from kfac_cli.cli.options import (
    ConfigFile,
    Dampings,
    Precision,
    Raw,
    RelativeDamping,
    Selecting,
    Writing,
)
from kfac_cli.cli.view import show
from kfac_cli.options.groups import Viewing


def regularize(
    *,
    source: Annotated[str, Argument(metavar="SOURCE", help="FILE, FILE:NAME, a folder or -.")],
    min_eigenvalue: Annotated[float | None, Option(metavar="X", help="The floor.")] = None,
    max_eigenvalue: Annotated[float | None, Option(metavar="X", help="The ceiling.")] = None,
    max_condition: Annotated[
        float | None, Option(metavar="K", help="Raise the floor to max eigenvalue / K.")
    ] = None,
    damping: Annotated[float | None, Option(metavar="L", help="Add L to the eigenvalues.")] = None,
    relative_damping: RelativeDamping = None,
    damping_mode: Annotated[
        DampingMode | None, Option(help="How a layer is damped: factor or pi. [default: factor]")
    ] = None,
    selection: Selecting,
    output: Writing,
    view: Viewing,
) -> int:
    """Damp factors and clamp their eigenvalues.

    \b
    Formula: Q clamp(w) Q^T, where (M + M^T) / 2 + L I = Q diag(w) Q^T. The
             bounds hold for the file as written.
    Shapes:  [d, d] or [k, d, d]. Other arrays are copied.
    Example: kfac regularize factors.h5 --max-condition 1e6 -o fixed.h5
    """
    from kfac_cli.commands.transform import regularize as command
    from kfac_cli.numerics.spectra.regularization import Bounds
    from kfac_cli.options.damping import damping_from

    amount = damping_from(damping, relative_damping)
    bounds = Bounds(min_eigenvalue, max_eigenvalue, max_condition)
    return show(
        view,
        command.COLUMNS,
        lambda: command.regularize_source(source, bounds, amount, damping_mode, selection, output),
        output.output,
    )


def precondition(
    *,
    grad: Annotated[str, Argument(metavar="GRAD", help="The gradient of the layer's weight.")],
    layer: Annotated[str, Argument(metavar="LAYER|A", help="A source with one layer, or A.")],
    g: Annotated[str | None, Argument(metavar="[G]", help="G, after A.")] = None,
    damped: Dampings,
    transpose: Annotated[
        bool, Option("--transpose", help="Take and return a weight that is stored [in, out].")
    ] = False,
    precision: Precision = None,
    raw: Raw = False,
    config: ConfigFile = None,
    output: Writing,
    view: Viewing,
) -> int:
    """The K-FAC update of a layer's gradient.

    \b
    Formula: G^-1 @ grad @ A^-1, with the layer damped as --damping-mode says;
             under ekfac, QG ((QG^T grad QA) / (lam + L)) QA^T
    Shapes:  grad [out, in] or [out, c, kh, kw], A [in, in] and G [out, out], or
             stacks by group. The result has the shape of grad.
    Example: kfac precondition grad.npy f.h5:conv1 --damping 1e-3 -o update.npy
    """
    from kfac_cli.commands.transform import precondition as command
    from kfac_cli.model.damping import NO_DAMPING
    from kfac_cli.options.damping import damping_from
    from kfac_cli.sources.selection import Selection

    damping = damping_from(*damped[:2])
    damping = NO_DAMPING if damping is None else damping
    reading = Selection((), (), raw, precision, config)
    texts = [grad, layer] if g is None else [grad, layer, g]
    return show(
        view,
        command.COLUMNS,
        lambda: command.precondition(texts, damping, *damped[2:], transpose, reading, output),
        output.output,
    )
