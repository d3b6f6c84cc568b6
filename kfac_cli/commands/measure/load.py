"""`load`: a source's factors as NumPy arrays."""

from collections.abc import Sequence

import numpy as np

from kfac_cli.errors import KfacError, SourceError
from kfac_cli.limits import require_matrix
from kfac_cli.model.arrays import Array, InMemory
from kfac_cli.numerics.spectra.profile import WEIGHT_ASYMMETRY
from kfac_cli.numerics.survey import survey
from kfac_cli.options.keywords import checked_keywords
from kfac_cli.report.remarks import Message
from kfac_cli.sources.factors import require_factors
from kfac_cli.sources.opening import FilePath, Source, Sources
from kfac_cli.sources.selection import Selection


@checked_keywords
def load(
    source: Source,
    *,
    select: Sequence[str] = (),
    exclude: Sequence[str] = (),
    raw: bool = False,
    config: FilePath | None = None,
) -> dict[str, Array]:
    """The factors, named and scaled as the commands show them. Probable weights are left out.

    Each is a fresh array in its stored type, but bfloat16 comes as float32 and a sum that is
    divided by its count as float64. One that cannot be read is an error.
    """
    with Sources(raw, config) as opened:
        found = require_factors([opened.one(source)], Selection(select, exclude), by_layer=False)
        for remark in found.remarks:
            if isinstance(remark, KfacError):
                raise remark
            if isinstance(remark, Message) and remark.kind == "error":
                raise SourceError(remark.text)
        factors = {}
        for entry, block, _ in found.factors:
            if block.is_weight:
                continue
            require_matrix(entry.array.label, entry.array.shape)
            values = np.array(entry.array.read())
            if not (block.presumed and survey(InMemory(values)).asymmetry > WEIGHT_ASYMMETRY):
                factors[entry.name] = values
    return factors
