"""The stated limits. Each is checked from a header or a shape, before any data is read."""

import math
from collections.abc import Sequence

from kfac_cli.errors import LimitError
from kfac_cli.machine import free_memory
from kfac_cli.spelling import option
from kfac_cli.text import byte_size, dims

MAX_NPY_HEADER = 2**16
MAX_HEADER = 100 * 2**20
# A bare pickle, a msgpack file or a zarr chunk, which must be unpacked whole.
MAX_LOADED = 2**34
MAX_NESTING = 100
MAX_ARRAYS = 100_000
MAX_AXES = 32
# The widest matrix whose entries LAPACK's 32-bit integers can count.
MAX_WIDTH = 46_340
MAX_RESULT = 2**31
# An array above MAX_HOLLOW bytes must be backed by at least one stored byte in HOLLOW_RATIO.
MAX_HOLLOW = 2**33
HOLLOW_RATIO = 10_000
# Vocabularies start at about this size, and no hidden layer in common use reaches it.
VOCABULARY_WIDTH = 30_000
VOCABULARY = (
    " A factor this wide is usually a vocabulary head's, which a GPU's eigensolver refuses too: "
    f"leave that layer out of the preconditioner, and out of this report with {option('exclude')}."
)


def require_header(size: int, limit: int = MAX_HEADER) -> None:
    if size > limit:
        raise LimitError(f"its header takes {byte_size(size)}; the limit is {byte_size(limit)}.")


def require_loadable(size: int) -> None:
    what = f"it must be unpacked whole, and its {byte_size(size)} would need {byte_size(3 * size)}"
    if size > MAX_LOADED:
        raise LimitError(f"{what}; the limit is a size of {byte_size(MAX_LOADED)}.")
    _require_free(what, 3 * size)


def require_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise LimitError(f"its nesting is deeper than the limit of {MAX_NESTING} levels.")


def require_count(arrays: int) -> None:
    if arrays > MAX_ARRAYS:
        raise LimitError(f"it holds more than the limit of {MAX_ARRAYS:,} arrays. Split it up.")


def require_backed(declared: int, stored: int) -> None:
    """Refuse a vast array that is nearly all fill value: scanning it could take days."""
    if declared > max(MAX_HOLLOW, stored * HOLLOW_RATIO):
        raise LimitError(
            f"it declares {byte_size(declared)} of values but stores only {byte_size(stored)}, "
            "which is past the limit. It was never filled in, or its header is damaged."
        )


def require_matrix(label: str, shape: Sequence[int], copies: float = 1.1) -> None:
    """Refuse an array that cannot be held whole, `copies` times over, in float64."""
    needed = 8 * math.prod(shape) * copies
    what = f"{label} is {dims(shape)} and would need {byte_size(needed)} of memory"
    advice = VOCABULARY if len(shape) == 2 and shape[0] == shape[1] >= VOCABULARY_WIDTH else ""
    if math.prod(shape) > MAX_WIDTH**2:
        raise LimitError(f"{what}; the limit is a width of {MAX_WIDTH:,}.{advice}")
    _require_free(what, needed, advice)


def require_result(what: str, shape: Sequence[int], copies: float = 2) -> None:
    """Refuse a result with too many entries, or one that does not fit in memory."""
    needed = 8 * math.prod(shape) * copies
    what = f"{what} would be {dims(shape)} and need {byte_size(needed)} of memory"
    if math.prod(shape) > MAX_RESULT:
        raise LimitError(f"{what}; the limit is {MAX_RESULT:,} entries.")
    _require_free(what, needed)


def _require_free(what: str, needed: float, advice: str = "") -> None:
    if needed > 2**26 and needed > (free := free_memory()):
        raise LimitError(f"{what}, but only {byte_size(free)} is free.{advice}")
