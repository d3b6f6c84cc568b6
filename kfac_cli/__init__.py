"""K-FAC diagnostics: the diagnoses and the arithmetic of the `kfac` command."""

import importlib
from typing import TYPE_CHECKING, Any

from kfac_cli.errors import (
    DimensionMismatchError,
    InvalidParameterError,
    KfacError,
    LimitError,
    NothingFoundError,
    OutputError,
    SourceError,
    WorkerError,
)
from kfac_cli.version import __version__ as __version__

if TYPE_CHECKING:
    from kfac_cli import testing as testing
    from kfac_cli import torch as torch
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
    from kfac_cli.diagnoses import (
        check,
        compare,
        condition,
        factors,
        fisher,
        fit_update,
        history,
        inspect,
        load,
        regularize,
        spectrum,
    )
    from kfac_cli.report.content import Finding
    from kfac_cli.report.result import Result


__all__ = [
    "DimensionMismatchError",
    "Finding",
    "InvalidParameterError",
    "KfacError",
    "LimitError",
    "NothingFoundError",
    "OutputError",
    "Result",
    "SourceError",
    "WorkerError",
    "batchnorm_statistics",
    "check",
    "clamp_eigenvalues",
    "compare",
    "condition",
    "condition_number_svd_approx",
    "conv_kfac_update",
    "diag_matrix",
    "eigenvalue_regularization",
    "exponential_moving_average",
    "factors",
    "fisher",
    "fit_update",
    "frobenius_norm",
    "grouped_conv_kfac",
    "history",
    "inspect",
    "kronecker_factors",
    "kronecker_product_approx",
    "load",
    "matrices_approx_equal",
    "precondition",
    "regularize",
    "spectrum",
    "symmetrize",
    "trace",
]


# The module that each public name comes from. Any other in `__all__` is from `api`.
_HOMES = {
    "Finding": "report.content",
    "Result": "report.result",
    "check": "diagnoses",
    "compare": "diagnoses",
    "condition": "diagnoses",
    "factors": "diagnoses",
    "fisher": "diagnoses",
    "fit_update": "diagnoses",
    "history": "diagnoses",
    "inspect": "diagnoses",
    "load": "diagnoses",
    "regularize": "diagnoses",
    "spectrum": "diagnoses",
}
_SUBMODULES = "testing", "torch"


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that `kfac --help` does not wait for NumPy."""
    if name in _SUBMODULES:
        return importlib.import_module(f"kfac_cli.{name}")
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = _HOMES.get(name, "api")
    return getattr(importlib.import_module(f"kfac_cli.{home}"), name)


def __dir__() -> list[str]:
    """List the public names but `torch`, which tools that read every attribute would import."""
    return [*__all__, "testing", "__version__"]
