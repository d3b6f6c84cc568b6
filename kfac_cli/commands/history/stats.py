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


class LayerStats(NamedTuple):
    """A layer's fingerprints. A weight that no curvature is known for has them too."""

    layer: Layer  # without its arrays
    pieces: Sequence[Sequence[AxisStats]] = ()  # the blocks that an optimiser has cut it into
    weight: Fingerprint | None = None
    is_matrix: bool = True  # and not a bias or the like
    has_row: bool = True  # it has curvature
    arrays: Sequence[str] = ()  # the names of its weight, factors and derived arrays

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


class CheckpointStats(NamedTuple):
    """A checkpoint as it comes from a worker."""

    layers: list[LayerStats]
    bad: list[BadArray]
    libraries: tuple[str, ...]
    records: Records
