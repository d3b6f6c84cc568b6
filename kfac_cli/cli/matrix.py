"""Small operations on matrices and vectors."""

from functools import partial
from typing import Annotated

from typer import Argument

from kfac_cli.cli.view import show
from kfac_cli.commands.transform.options import ClampOptions, EmaOptions, MatrixOptions
from kfac_cli.options.groups import Viewing
from kfac_cli.runtime.context import COMMAND_LINE

Vector = Annotated[str, Argument(metavar="V", help="A vector.")]


def kron(
    a: Annotated[str, Argument(metavar="A", help="The left matrix.")],
    b: Annotated[str, Argument(metavar="B", help="The right matrix.")],
    options: MatrixOptions,
    view: Viewing,
) -> int:
    """The Kronecker product.

    \b
    Formula: (A (x) B)[i p + k, j q + l] = A[i, j] * B[k, l]
    Shapes:  [m, n] and [p, q] give [m p, n q].
    Example: kfac matrix kron f.h5:fc/G f.h5:fc/A -o fisher.npy
    """
    from kfac_cli.commands.transform import matrix

    run = partial(matrix.kron, a, b, options)
    return show(view, matrix.COLUMNS, run, options.output)


def ema(
    current: Annotated[str, Argument(metavar="CURRENT", help="The running average.")],
    new: Annotated[str, Argument(metavar="NEW", help="The new values.")],
    options: EmaOptions,
    view: Viewing,
) -> int:
    """One step of an exponential moving average.

    \b
    Formula: D * current + (1 - D) * new
    Shapes:  any, equal on both sides. Several arrays go name by name.
    Example: kfac matrix ema running.h5 batch.h5 --decay 0.95 -o next.h5
    """
    from kfac_cli.commands.transform import matrix

    run = partial(matrix.ema, current, new, options, COMMAND_LINE)
    return show(view, matrix.COLUMNS, run, options.output)


def diag(vector: Vector, options: MatrixOptions, view: Viewing) -> int:
    """The diagonal matrix of a vector.

    \b
    Formula: M[i, i] = V[i]
    Shapes:  [n] gives [n, n].
    Example: kfac matrix diag eigenvalues.npy -o diagonal.npy
    """
    from kfac_cli.commands.transform import matrix

    run = partial(matrix.diag, vector, options)
    return show(view, matrix.COLUMNS, run, options.output)


def symmetrize(
    source: Annotated[str, Argument(metavar="M", help="A square matrix.")],
    options: MatrixOptions,
    view: Viewing,
) -> int:
    """The symmetric part of a matrix.

    \b
    Formula: (M + M^T) / 2
    Shapes:  [d, d] or [k, d, d].
    Example: kfac matrix symmetrize A.npy -o symmetric.npy
    """
    from kfac_cli.commands.transform import matrix

    run = partial(matrix.symmetrize, source, options)
    return show(view, matrix.COLUMNS, run, options.output)


def clamp(vector: Vector, options: ClampOptions, view: Viewing) -> int:
    """Clamp a vector of eigenvalues.

    \b
    Formula: min(max(V, --min), --max)
    Shapes:  [n] gives [n].
    Example: kfac matrix clamp eigenvalues.npy --min 1e-6 --max 1e3 -o clamped.npy
    """
    from kfac_cli.commands.transform import matrix

    run = partial(matrix.clamp, vector, options)
    return show(view, matrix.COLUMNS, run, options.output)
