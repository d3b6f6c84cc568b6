"""What one pass over an array keeps of it: enough to tell later how it has changed."""

import functools
import hashlib
import math
from dataclasses import dataclass

import numpy as np
from zlib_ng import zlib_ng

from kfac_cli.model.arrays import Array, Floats, LazyArray, boxes, is_square, row_boxes
from kfac_cli.model.views import Triangle
from kfac_cli.numerics.finite import BadValues
from kfac_cli.numerics.norms import frobenius
from kfac_cli.numerics.stats import ArrayStats

# Entries in a sketch. A distance between two is right to about sqrt(1 / (2 * SKETCH)) = 2%, and
# an array of no more entries than this is kept whole.
SKETCH = 1024
# Entries in a sample, or up to twice as many. A share of them is right to about 2%.
SAMPLE = 512
# Entries read at once. With fewer, threads spend their time handing over the interpreter's lock.
CHUNK = 2**20


@dataclass(frozen=True, slots=True, kw_only=True)
class Fingerprint(ArrayStats):
    """An array's stats, and what shows later how it has changed. Only a factor has a trace."""

    digest: int  # the CRC-32 of its entries, in order
    # A linear map of the entries that keeps their norm: each is added, with a random sign, to one
    # of SKETCH sums. Of a packed triangle, the entries off the diagonal then count half.
    sketch: Floats | None = None
    sample: Floats | None = None  # evenly spaced entries, the same ones for every array of its size
    diagonal: Floats | None = None
    packed: bool = False

    def is_same(self, other: "Fingerprint") -> bool:
        """Return whether the two arrays are the same to the bit."""
        is_same_size = self.frobenius == other.frobenius or bool(self.bad.total)
        return self.digest == other.digest and is_same_size


@np.errstate(all="ignore")
def fingerprint(
    array: LazyArray,
    sketched: bool = False,
    factor: bool = False,
    sampled: bool = False,
    digested: bool = True,
) -> Fingerprint:
    """Read `array` once, and return its norm and bad values with what is asked for.

    A `factor` is a symmetric matrix, a stack of them, or a diagonal, and gets its diagonal kept.
    """
    packed = isinstance(array, Triangle)
    stored = array.base if isinstance(array, Triangle) else array
    diagonal = _Picker(_diagonal_places(array) if factor else np.empty(0, int))
    sample = _Picker(_sample_places(stored.size) if sampled else np.empty(0, int))
    sketch = np.zeros(min(stored.size, SKETCH))
    bad = BadValues()
    norm = 0.0
    digest = 0
    start = 0
    in_order = sketched or factor or sampled or stored.row_major
    cuts = row_boxes(stored.shape, CHUNK) if in_order else boxes(stored)
    for turn, (box, block) in enumerate(stored.scan(cuts)):
        flat = block.ravel(order="C" if in_order else "K")
        if flat.dtype not in (np.float32, np.float64):
            flat = flat.astype(np.float32 if flat.itemsize < 4 else np.float64)
        squares = _squares(flat)
        # float32's squares leave its range long before its values do.
        in_range = 1e-20 < squares < 1e30
        size = math.sqrt(squares) if in_range else frobenius(flat)
        if not math.isfinite(size):
            bad.add(block, box)
        norm = math.hypot(norm, size)
        if digested:
            digest = zlib_ng.crc32(flat.data, digest)
        diagonal.pick(flat, start)
        sample.pick(flat, start)
        if sketched and stored.size <= SKETCH:
            sketch[start : start + flat.size] = flat
        elif sketched:
            # Each block has the same signs, so each is turned by another amount.
            sketch += np.roll(_folded(flat if in_range else flat.astype(np.float64)), 37 * turn)
        start += flat.size
    if packed:
        # Each entry off the diagonal stands for two.
        norm *= math.sqrt(max(1.0, 2 - (frobenius(diagonal.values) / (norm or 1)) ** 2))
    return Fingerprint(
        shape=array.shape,
        dtype=array.dtype,
        bad=bad,
        frobenius=norm,
        trace=float(diagonal.values.sum()) if factor else math.nan,
        digest=digest,
        sketch=sketch if sketched else None,
        sample=sample.values if sampled else None,
        diagonal=diagonal.values if factor else None,
        packed=packed,
    )


class _Picker:
    """Collects the entries at some places of a flattened array, as its blocks go by."""

    def __init__(self, places: Array) -> None:
        self.places = places  # ascending
        self.values = np.empty(len(places))

    def pick(self, flat: Array, start: int) -> None:
        """Take what is wanted of `flat`, whose first entry has the place `start`."""
        if len(self.places):
            inside = slice(*np.searchsorted(self.places, (start, start + flat.size)))
            self.values[inside] = flat[self.places[inside] - start]


def _squares(flat: Array) -> float:
    """Return the sum of squares, from short sums in the stored type that are added in float64."""
    cut = len(flat) - len(flat) % SKETCH
    total = float(np.dot(flat[cut:], flat[cut:]))
    if cut:
        rows = flat[:cut].reshape(-1, SKETCH)
        total += float(np.vecdot(rows, rows).sum(dtype=float))
    return total


def _diagonal_places(array: LazyArray) -> Array:
    """Return where the diagonal lies among the stored entries, in order."""
    n = array.shape[-1]
    i = np.arange(n)
    if isinstance(array, Triangle):
        return i * n - i * (i - 1) // 2
    if not is_square(array.shape):
        return np.arange(array.size if array.ndim == 1 else 0)
    return (np.arange(array.size // n**2)[:, None] * n**2 + i * (n + 1)).ravel()


def _sample_places(size: int) -> Array:
    """Return evenly spaced places. An odd stride does not keep to one column of an even width."""
    return np.arange(0, size, (size // SAMPLE) | 1)


@functools.cache
def _signs() -> Array:
    """Return CHUNK random signs as rows of SKETCH, which are the same in every process."""
    bits = np.unpackbits(np.frombuffer(hashlib.shake_128().digest(CHUNK // 8), np.uint8))
    return (1 - 2 * bits.view(np.int8)).astype(np.float32).reshape(-1, SKETCH)


def _folded(flat: Array) -> Floats:
    """Return the sketch [SKETCH] of one block: the sum of its rows, each entry with its sign."""
    rows, rest = divmod(len(flat), SKETCH)
    sums = np.einsum("ij,ij->j", flat[: rows * SKETCH].reshape(rows, SKETCH), _signs()[:rows])
    sums[:rest] += flat[rows * SKETCH :] * _signs()[-1, :rest]
    return np.asarray(sums, np.float64)


@np.errstate(all="ignore")
def change(new: Fingerprint, old: Fingerprint) -> float | None:
    """Return ||M / ||M|| - M' / ||M'|| ||_F, from 0 to 2, or None if the two cannot be compared.

    A matrix of zeros stays as it is.
    """
    if new.sketch is None or old.sketch is None or new.bad.total or old.bad.total:
        return None
    if len(new.sketch) != len(old.sketch) or new.packed != old.packed:
        return None
    new_scale = 1 / (new.frobenius or 1)
    old_scale = 1 / (old.frobenius or 1)
    size = frobenius(new.sketch * new_scale - old.sketch * old_scale)
    if new.packed and new.diagonal is not None and old.diagonal is not None:
        along = frobenius(new.diagonal * new_scale - old.diagonal * old_scale)
        size = math.sqrt(max(2 * size * size - along * along, along * along))
    return min(size, 2.0) if math.isfinite(size) else None


def share_unchanged(new: Fingerprint, old: Fingerprint) -> float | None:
    """Return the share of the sampled entries, zeros apart, that are the same in both."""
    if new.sample is None or old.sample is None or new.shape != old.shape:
        return None
    in_use = (new.sample != 0) | (old.sample != 0)
    return float((new.sample == old.sample)[in_use].mean()) if in_use.any() else None
