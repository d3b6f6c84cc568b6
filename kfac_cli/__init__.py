"""K-FAC diagnostics on NumPy arrays, with the arithmetic of the `kfac` command."""

from typing import TYPE_CHECKING, Any

from kfac_cli.errors import DimensionMismatchError, InvalidParameterError, KfacError

if TYPE_CHECKING:
    from kfac_cli.api import (
        batchnorm_statistics,
        clamp_eigenvalues,
        condition_number_svd_approx,
        conv_kfac_update,
        diag_matrix,
        eigenvalue_regularization,
        exponential_moving_average,
        frobenius_norm,
        grouped_conv_kfac,
        kronecker_factors,
        kronecker_product_approx,
        matrices_approx_equal,
        precondition,
        symmetrize,
        trace,
    )

__version__ = "0.1.0"

__all__ = [
    "DimensionMismatchError",
    "InvalidParameterError",
    "KfacError",
    "batchnorm_statistics",
    "clamp_eigenvalues",
    "condition_number_svd_approx",
    "conv_kfac_update",
    "diag_matrix",
    "eigenvalue_regularization",
    "exponential_moving_average",
    "frobenius_norm",
    "grouped_conv_kfac",
    "kronecker_factors",
    "kronecker_product_approx",
    "matrices_approx_equal",
    "precondition",
    "symmetrize",
    "trace",
]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `kfac --help` does not wait for NumPy.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kfac_cli import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
