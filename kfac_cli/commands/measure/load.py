"""`load`: a source's factors as NumPy arrays."""

from collections.abc import Sequence

import numpy as np

from kfac_cli.commands.measure.options import LoadOptions
from kfac_cli.errors import KfacError, SourceError
from kfac_cli.limits import require_matrix
from kfac_cli.model.arrays import Array, InMemory
from kfac_cli.numerics.spectra.profile import WEIGHT_ASYMMETRY
from kfac_cli.numerics.survey import survey
from kfac_cli.options.config_file import load_config
from kfac_cli.report.remarks import Message, Remark
from kfac_cli.sources.factors import require_factors
from kfac_cli.sources.opening import Source, Sources
from kfac_cli.sources.selection import Selection


def load(source: Source, options: LoadOptions) -> dict[str, Array]:
    """Return a fresh copy of each selected factor by its name, without the probable weights."""
    selection = Selection(options.select, options.exclude)
    factors = {}
    with Sources(options.raw, load_config(options.config)) as opened:
        found = require_factors([opened.one(source)], selection, by_layer=False)
        _raise_first_error(found.remarks)
        for entry, layer, _ in found.factors:
            if layer.is_weight:
                continue
            require_matrix(entry.array.label, entry.array.shape)
            values = np.array(entry.array.read())
            if layer.presumed and survey(InMemory(values)).asymmetry > WEIGHT_ASYMMETRY:
                continue
            factors[entry.name] = values
    return factors


def _raise_first_error(remarks: Sequence[Remark]) -> None:
    """Raise an error that a command would print, since `load` has no report to put it in."""
    for remark in remarks:
        if isinstance(remark, KfacError):
            raise remark
        if isinstance(remark, Message) and remark.kind == "error":
            raise SourceError(remark.text)
