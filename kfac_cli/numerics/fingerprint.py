"""What one pass over an array keeps of it: enough to tell later how it has changed."""

import functools
import hashlib
import math
from dataclasses import dataclass

import numpy as np

from kfac_cli.model.arrays import Array, Floats, LazyArray, boxes, is_square, row_boxes
from kfac_cli.model.views import Triangle
from kfac_cli.numerics.finite import BadValues
from kfac_cli.numerics.norms import frobenius
from kfac_cli.numerics.stats import ArrayStats

# Entries in a sketch. A distance between two is right to about sqrt(1 / (2 * SKETCH)) = 2%, and
# an array of no more entries than this is kept whole.
SKETCH = 1024
# Entries read at once. With fewer, threads spend their time handing over the interpreter's lock.
CHUNK = 2**20


@dataclass(frozen=True, slots=True, kw_only=True)
class Fingerprint(ArrayStats):
    """An array's stats, and what shows later how it has changed. Only a factor has a trace."""

    digest: int  # equal for arrays that are the same to the bit
    # A linear map of the entries that keeps their norm: each is added, with a random sign, to one
    # of SKETCH sums. Of a packed triangle, the entries off the diagonal then count half.
    sketch: Floats | None = None
    diagonal: Floats | None = None
    packed: bool = False


@functools.cache
def _signs() -> Array:
    bits = np.unpackbits(np.frombuffer(hashlib.shake_128().digest(CHUNK // 8), np.uint8))
    return (1 - 2 * bits.view(np.int8)).astype(np.float32).reshape(-1, SKETCH)


@np.errstate(all="ignore")
def fingerprint(array: LazyArray, sketched: bool = False, factor: bool = False) -> Fingerprint:
    """Read `array` once. A `factor` is a symmetric matrix, a stack of them, or a diagonal."""
    packed = isinstance(array, Triangle)
    stored = array.base if isinstance(array, Triangle) else array
    places = _diagonal_places(array) if factor else np.empty(0, int)
    norm, digest, bad, start = 0.0, 0, BadValues(), 0
    sketch, diagonal = np.zeros(min(stored.size, SKETCH)), np.empty(len(places))
    in_order = sketched or factor or stored.row_major
    cuts = row_boxes(stored.shape, CHUNK) if in_order else boxes(stored)
    for turn, (box, block) in enumerate(stored.scan(cuts)):
        flat = block.ravel(order="C" if in_order else "K")
        flat = flat if flat.dtype in (np.float32, np.float64) else flat.astype(np.float64)
        squares = _squares(flat)
        # float32's squares leave its range long before its values do.
        wide = not 1e-20 < squares < 1e30
        size = frobenius(flat) if wide else math.sqrt(squares)
        if not math.isfinite(size):
            bad.add(block, box)
        norm = math.hypot(norm, size)
        digest += int(flat.view(f"u{flat.itemsize}" if flat.nbytes % 8 else "u8").sum(dtype="u8"))
        inside = slice(*np.searchsorted(places, (start, start + flat.size)))
        diagonal[inside], start = flat[places[inside] - start], start + flat.size
        if sketched and stored.size <= SKETCH:
            sketch[start - flat.size : start] = flat
        elif sketched:
            sketch += np.roll(_folded(flat.astype(np.float64) if wide else flat), 37 * turn)
    if packed:
        norm *= math.sqrt(max(1.0, 2 - (frobenius(diagonal) / (norm or 1)) ** 2))
    return Fingerprint(
        shape=array.shape,
        dtype=array.dtype,
        bad=bad,
        frobenius=norm,
        trace=float(diagonal.sum()) if factor else math.nan,
        digest=digest,
        sketch=sketch if sketched else None,
        diagonal=diagonal if factor else None,
        packed=packed,
    )


def _squares(flat: Array) -> float:
    """Short sums in the stored type, added up in float64."""
    cut = len(flat) - len(flat) % SKETCH
    rows, rest = flat[:cut].reshape(-1, SKETCH), flat[cut:]
    return float(np.dot(rest, rest)) + (float(np.vecdot(rows, rows).sum(dtype=float)) if cut else 0)


def _diagonal_places(array: LazyArray) -> Array:
    """Where the diagonal lies among the stored entries, in order."""
    n = array.shape[-1]
    i = np.arange(n)
    if isinstance(array, Triangle):
        return i * n - i * (i - 1) // 2
    if not is_square(array.shape):
        return np.arange(array.size if array.ndim == 1 else 0)
    return (np.arange(array.size // n**2)[:, None] * n**2 + i * (n + 1)).ravel()


def _folded(flat: Array) -> Floats:
    rows, rest = divmod(len(flat), SKETCH)
    sums = np.einsum("ij,ij->j", flat[: rows * SKETCH].reshape(rows, SKETCH), _signs()[:rows])
    sums[:rest] += flat[rows * SKETCH :] * _signs()[-1, :rest]
    return np.asarray(sums, np.float64)


@np.errstate(all="ignore")
def change(new: Fingerprint, old: Fingerprint) -> float | None:
    """||M / ||M|| - M' / ||M'|| ||_F, where a matrix of zeros stays as it is."""
    if new.sketch is None or old.sketch is None or new.bad.total or old.bad.total:
        return None
    if (len(new.sketch), new.packed) != (len(old.sketch), old.packed):
        return None
    scales = 1 / (new.frobenius or 1), 1 / (old.frobenius or 1)
    size = frobenius(new.sketch * scales[0] - old.sketch * scales[1])
    if new.packed and new.diagonal is not None and old.diagonal is not None:
        along = frobenius(new.diagonal * scales[0] - old.diagonal * scales[1])
        size = math.sqrt(max(2 * size * size - along * along, along * along))
    return min(size, 2.0) if math.isfinite(size) else None
