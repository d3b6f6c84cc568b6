"""The commands as Python functions. Each keyword is one of the command's long options."""

import functools
import inspect as introspection
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from kfac_cli.commands.check import command as check_command
from kfac_cli.commands.check.options import CheckOptions
from kfac_cli.commands.compare import command as compare_command
from kfac_cli.commands.compare.options import CompareOptions
from kfac_cli.commands.explain.registry import gate_config
from kfac_cli.commands.fit import command as fit_command
from kfac_cli.commands.fit.options import FitOptions
from kfac_cli.commands.history import command as history_command
from kfac_cli.commands.history.options import HistoryOptions
from kfac_cli.commands.measure import condition as condition_command
from kfac_cli.commands.measure import inspect as inspect_command
from kfac_cli.commands.measure import load as load_command
from kfac_cli.commands.measure import spectrum as spectrum_command
from kfac_cli.commands.measure.options import (
    ConditionOptions,
    InspectOptions,
    LoadOptions,
    SpectrumOptions,
)
from kfac_cli.commands.reference import factors as factors_command
from kfac_cli.commands.reference import fisher as fisher_command
from kfac_cli.commands.reference.options import FactorsOptions, FisherOptions
from kfac_cli.commands.transform import regularize as regularize_command
from kfac_cli.commands.transform.options import RegularizeOptions
from kfac_cli.model.arrays import Array
from kfac_cli.options.declare import Options
from kfac_cli.report.result import Result
from kfac_cli.runtime.context import LIBRARY
from kfac_cli.sources.opening import Source

P = ParamSpec("P")
T = TypeVar("T")


def takes(group: type[Options]) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Make a function's `**keywords` be the options of `group`, for `help` and for typos."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        signature = introspection.signature(function)
        *positional, _ = signature.parameters.values()
        keywords = [
            introspection.Parameter(x.name, introspection.Parameter.KEYWORD_ONLY, default=x.default)
            for x in group.declared()
        ]
        signature = signature.replace(parameters=[*positional, *keywords])

        @functools.wraps(function)
        def call(*arguments: P.args, **given: P.kwargs) -> T:
            for name in given:
                if name not in signature.parameters:
                    raise TypeError(
                        f"{function.__name__}() got an unexpected keyword argument {name!r}"
                    )
            return function(*arguments, **given)

        call.__signature__ = signature  # type: ignore[attr-defined]
        return call

    return decorate


@takes(CheckOptions)
def check(*sources: Source, **keywords: Any) -> Result:
    """Name the sick layers, the likely cause and the fix.

    A keyword beats the file `config`, which beats what the dump itself records.
    """
    options = CheckOptions(**keywords)
    return check_command.check(
        sources, options, gate_config(options.config, options.ignore), LIBRARY
    )


@takes(CompareOptions)
def compare(actual: Source, expected: Source, **keywords: Any) -> Result:
    """Test that size(actual - expected) <= atol + rtol * size(expected), and say why if not."""
    return compare_command.compare(actual, expected, CompareOptions(**keywords), LIBRARY)


@takes(FitOptions)
def fit_update(
    grad: Source, update: Source, layer: Source, g: Source | None = None, **keywords: Any
) -> Result:
    """Find the damping mode, damping, exponent and scale that made `update` of `grad`.

    `layer` has one layer, or is one square matrix. With `g` it is A.
    """
    return fit_command.fit_update(grad, update, layer, g, FitOptions(**keywords), LIBRARY)


@takes(HistoryOptions)
def history(*sources: Source, **keywords: Any) -> Result:
    """Find the first bad and the last good of a run's checkpoints, and the likeliest cause."""
    options = HistoryOptions(**keywords)
    return history_command.history(
        sources, options, gate_config(options.config, options.ignore), LIBRARY
    )


@takes(ConditionOptions)
def condition(*sources: Source, **keywords: Any) -> Result:
    """Give the condition number of each factor M + L I, or with `layers` of each G (x) A."""
    return condition_command.condition(sources, ConditionOptions(**keywords), LIBRARY)


@takes(SpectrumOptions)
def spectrum(*sources: Source, **keywords: Any) -> Result:
    """Give the rank, log-determinant and so on of each factor or layer, from its eigenvalues."""
    return spectrum_command.spectrum(sources, SpectrumOptions(**keywords), LIBRARY)


@takes(FactorsOptions)
def factors(source: Source, grads: Source | None = None, **keywords: Any) -> Result:
    """Work out A [in, in] and G [out, out], and give them by name in the result's `arrays`.

    `source` is a recording or, with `grads`, one layer's inputs. A list of arrays is its batches.
    """
    return factors_command.factors(source, grads, FactorsOptions(**keywords), LIBRARY)


@takes(FisherOptions)
def fisher(source: Source, grads: Source | None = None, **keywords: Any) -> Result:
    """Give the distance of K-FAC and its kin from each layer's Fisher, of the type recorded.

    `source` and `grads` are as for `factors`.
    """
    return fisher_command.fisher(source, grads, FisherOptions(**keywords), LIBRARY)


@takes(RegularizeOptions)
def regularize(source: Source, **keywords: Any) -> Result:
    """Damp and clamp the factors, and give them and a copy of the rest in the result's `arrays`."""
    return regularize_command.regularize(source, RegularizeOptions(**keywords), LIBRARY)


@takes(LoadOptions)
def load(source: Source, **keywords: Any) -> dict[str, Array]:
    """Return the factors, named and scaled as the commands show them, less probable weights.

    Each is a fresh array in its stored type, but bfloat16 comes as float32 and a sum that is
    divided by its count as float64. One that cannot be read is an error. Of the file `config`,
    only the layouts are used.
    """
    return load_command.load(source, LoadOptions(**keywords))


@takes(InspectOptions)
def inspect(*sources: Source, **keywords: Any) -> Result:
    """List every array with its shape, type and norms."""
    return inspect_command.inspect(sources, InspectOptions(**keywords), LIBRARY)
