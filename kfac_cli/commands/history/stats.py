"""What is kept of one checkpoint once it has been read: a fingerprint of each array."""

from collections.abc import Sequence
from typing import NamedTuple

from kfac_cli.model.layer import Layer
from kfac_cli.model.records import Records
from kfac_cli.numerics.fingerprint import Fingerprint
from kfac_cli.numerics.finite import BadValues


class AxisStats(NamedTuple):
    """A factor [width, width], with the basis or root that is derived from it."""

    factor: Fingerprint
    width: int
    eps: float  # of the coarser of their types
    of_gradients: bool  # as all are but K-FAC's A
    derived: Fingerprint | None = None
    untouched: bool = False  # the derived array may still be as the optimiser set it up


class StateStats(NamedTuple):
    """What is kept of a parameter's moments."""

    first_norm: float | None = None
    share_under_epsilon: float | None = None  # of the second moment's roots


class LayerStats(NamedTuple):
    """The fingerprints of a layer, a parameter, or a weight of which nothing more is known."""

    layer: Layer  # without its arrays
    pieces: Sequence[Sequence[AxisStats]] = ()  # the blocks that an optimiser has cut it into
    weight: Fingerprint | None = None
    weight_name: str | None = None  # in the model
    is_matrix: bool = True  # and not a bias or the like
    has_curvature: bool = False
    arrays: Sequence[str] = ()  # the names of its weight, factors and derived arrays
    state: StateStats | None = None  # None if its optimiser keeps nothing for it
    # Whether it has derived arrays with no factor beside them, and all are multiples of I.
    bare_identity: bool = False
    bare_digests: Sequence[int] = ()  # of those arrays
    logit_spread: float | None = None  # if it holds attention's queries

    @property
    def axes(self) -> list[AxisStats]:
        """The axes of all its pieces."""
        return [axis for piece in self.pieces for axis in piece]


class BadArray(NamedTuple):
    """An array that holds NaN, or Inf that is not meant."""

    name: str
    title: str | None  # of the layer that it belongs to
    dtype: str
    values: BadValues
    is_setting: bool = False  # an optimiser's, such as its learning rate


class CheckpointStats(NamedTuple):
    """A checkpoint as it comes from a worker."""

    layers: list[LayerStats]
    bad: list[BadArray]
    libraries: tuple[str, ...]
    records: Records
    unselected_counter: int = 0  # the highest among the layers that are left out
