"""The stated limits. Each is checked from a header or a shape, before any data is read."""

import math
from collections.abc import Sequence

from kfac_cli.errors import LimitError
from kfac_cli.machine import free_memory
from kfac_cli.spelling import option
from kfac_cli.text import byte_size, dims

# The bytes of a header, which is parsed whole. The first is all that version 1 of .npy can hold,
# and the second is about what safetensors itself allows.
MAX_NPY_HEADER = 2**16
MAX_HEADER = 100 * 2**20
# The bytes of a bare pickle, a msgpack file or a zarr chunk, which must be unpacked whole.
MAX_LOADED = 2**34
# How many times its own size such a file may take in memory while it is unpacked.
LOADED_COPIES = 3
# Far beyond any real checkpoint, and within Python's limit on recursion.
MAX_NESTING = 100
# The arrays of one source, each of which costs some memory and a row of the report.
MAX_ARRAYS = 100_000
# The most axes that every version of NumPy can hold.
MAX_AXES = 32
# The widest matrix whose entries LAPACK's 32-bit integers can count.
MAX_WIDTH = 46_340
# The entries of a result, which is 16 GiB in float64.
MAX_RESULT = 2**31
# An array above MAX_HOLLOW bytes must be backed by at least one stored byte in HOLLOW_RATIO.
MAX_HOLLOW = 2**33
HOLLOW_RATIO = 10_000
# So few bytes that it is not worth asking the system how many are free.
ALWAYS_FREE = 2**26
FLOAT64_BYTES = 8
# Vocabularies start at about this size, and no hidden layer in common use reaches it.
VOCABULARY_WIDTH = 30_000
VOCABULARY_ADVICE = (
    " A factor this wide is usually a vocabulary head's, which a GPU's eigensolver refuses too: "
    f"leave that layer out of the preconditioner, and out of this report with {option('exclude')}."
)


def require_header(size: int, limit: int = MAX_HEADER) -> None:
    """Raise LimitError if a header of `size` bytes is larger than `limit`."""
    if size > limit:
        raise LimitError(f"its header takes {byte_size(size)}; the limit is {byte_size(limit)}.")


def require_loadable(size: int) -> None:
    """Raise LimitError if `size` bytes are too many to unpack whole, or to fit in free memory."""
    needed = LOADED_COPIES * size
    demand = f"it must be unpacked whole, and its {byte_size(size)} would need {byte_size(needed)}"
    if size > MAX_LOADED:
        raise LimitError(f"{demand}; the limit is a size of {byte_size(MAX_LOADED)}.")
    _require_free(demand, needed)


def require_nesting(depth: int) -> None:
    """Raise LimitError if groups, folders or objects lie more than MAX_NESTING levels deep."""
    if depth > MAX_NESTING:
        raise LimitError(f"its nesting is deeper than the limit of {MAX_NESTING} levels.")


def require_count(arrays: int) -> None:
    """Raise LimitError if a source has more than MAX_ARRAYS `arrays`."""
    if arrays > MAX_ARRAYS:
        raise LimitError(f"it holds more than the limit of {MAX_ARRAYS:,} arrays. Split it up.")


def require_backed(declared: int, stored: int) -> None:
    """Raise LimitError for a vast array that is nearly all fill value, as a scan could take days.

    `declared` is the bytes that its shape implies, and `stored` the bytes that it has on disk.
    """
    if declared > max(MAX_HOLLOW, stored * HOLLOW_RATIO):
        raise LimitError(
            f"it declares {byte_size(declared)} of values but stores only {byte_size(stored)}, "
            "which is past the limit. It was never filled in, or its header is damaged."
        )


def require_matrix(label: str, shape: Sequence[int], copies: float = 1.1) -> None:
    """Raise LimitError if the array `label` cannot be held whole in float64, `copies` times over.

    The default is for a solver that works in place, and needs a tenth more for its workspace.
    """
    entries = math.prod(shape)
    needed = FLOAT64_BYTES * entries * copies
    demand = f"{label} is {dims(shape)} and would need {byte_size(needed)} of memory"
    advice = ""
    if len(shape) == 2 and shape[0] == shape[1] and shape[0] >= VOCABULARY_WIDTH:
        advice = VOCABULARY_ADVICE
    if entries > MAX_WIDTH**2:
        raise LimitError(f"{demand}; the limit is a width of {MAX_WIDTH:,}.{advice}")
    _require_free(demand, needed, advice)


def require_result(what: str, shape: Sequence[int], copies: float = 2) -> None:
    """Raise LimitError if a result has too many entries, or `copies` of it do not fit in memory.

    `what` names the result, as the subject of the message.
    """
    entries = math.prod(shape)
    needed = FLOAT64_BYTES * entries * copies
    demand = f"{what} would be {dims(shape)} and need {byte_size(needed)} of memory"
    if entries > MAX_RESULT:
        raise LimitError(f"{demand}; the limit is {MAX_RESULT:,} entries.")
    _require_free(demand, needed)


def _require_free(demand: str, needed: float, advice: str = "") -> None:
    """Raise LimitError unless `needed` bytes are free. Its message starts with `demand`."""
    if needed <= ALWAYS_FREE:
        return
    free = free_memory()
    if needed > free:
        raise LimitError(f"{demand}, but only {byte_size(free)} is free.{advice}")
