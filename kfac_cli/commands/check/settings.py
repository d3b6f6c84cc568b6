"""The settings under which a factor is judged: the caller's, the config's, then the dump's."""

from collections.abc import Sequence

from kfac_cli.choices import DampingMode
from kfac_cli.model.damping import Damping
from kfac_cli.model.layer import Entry, Layer
from kfac_cli.numerics.precision import coarsest, float_type
from kfac_cli.options.config import Config
from kfac_cli.options.settings import Settings
from kfac_cli.sources.factors import Factor


def factor_names(factor: Factor) -> list[str]:
    """Return every name by which an override may select `factor`."""
    return [factor.entry.name, factor.entry.whole.name, *factor.layer_names]


def factor_settings(config: Config, factor: Factor, names: Sequence[str]) -> Settings:
    """Return the settings for what goes by `names`, filled in from what `factor`'s dump records."""
    layer = factor.layer
    settings = config.settings(names, layer.model_name)
    if layer.summed_in and not settings.precision:
        precision = float_type(coarsest([factor.entry.array.dtype, layer.summed_in]))
        settings = settings._replace(precision=precision)
    if settings.damping is None:
        settings = settings._replace(damping=recorded_damping(layer, factor.entry))
    # With no damping, a library's way of adding one says nothing about how to judge.
    mode = DampingMode.FACTOR if settings.damping is None else layer.mode
    return settings._replace(damping_mode=settings.damping_mode or mode)


def derived_settings(config: Config, layer: Layer, entries: Sequence[Entry]) -> Settings:
    """Return the settings for some arrays of `layer`, which in K-FAC also go by its name."""
    names = [entry.name for entry in entries]
    if layer.is_layer:
        names.append(layer.name)
    return config.settings(names, layer.model_name)


def recorded_damping(layer: Layer, factor: Entry | None = None) -> Damping | None:
    """Return the damping that the library saved for `factor`, or else for all of `layer`."""
    if layer.library is None:
        return None
    for axis in layer.axes:
        if factor is not None and axis.covariance is factor and axis.damping is not None:
            return Damping(axis.damping)
    return None if layer.library.damping is None else Damping(layer.library.damping)
