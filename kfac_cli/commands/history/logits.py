"""Measures the spread of each attention layer's logits in one checkpoint."""

import math

from kfac_cli.model.arrays import Floats, LazyArray
from kfac_cli.numerics.attention import logit_spread
from kfac_cli.sources.layouts.attention import Attention

# A checkpoint does not say how many heads there are, so they are taken to be this wide at most.
# For weights that are not aligned, the spread is the same whatever the width.
HEAD_WIDTH = 64


def largest_spread(attention: Attention) -> float | None:
    """Return the largest `logit_spread` of its heads, or None if the shapes are not attention's."""
    query = attention.query.array
    key = attention.key.array
    is_fused = attention.query is attention.key
    # GPT-2 keeps its weights as [in, out].
    is_transposed = is_fused and query.shape[1] == 3 * query.shape[0]
    rows, width = query.shape[::-1] if is_transposed else query.shape
    query_rows, key_rows, key_start = rows, key.shape[0], 0
    if is_fused:
        # With fewer heads for keys and values, the queries still have `width` rows.
        query_rows = rows // 3 if rows % 3 == 0 and rows >= 3 * width else width
        key_rows = (rows - query_rows) // 2
        key_start = query_rows
    if key_rows < 2 or query_rows % key_rows or (not is_fused and key.shape[1] != width):
        return None
    most = min(HEAD_WIDTH, key_rows, max(query_rows // 2, 1))
    head = max(size for size in range(1, most + 1) if key_rows % size == 0)
    gain = None
    if attention.gain and attention.gain.array.shape == (width,):
        gain = attention.gain.array.load()
    largest = 0.0
    sharing = query_rows // key_rows
    for index in range(key_rows // head):
        keys = _rows(key, key_start + index * head, head, is_transposed)
        for own in range(index * sharing, (index + 1) * sharing):
            spread = logit_spread(_rows(query, own * head, head, is_transposed), keys, gain)
            if not math.isfinite(spread):
                return None
            largest = max(largest, spread)
    return largest


def _rows(weight: LazyArray, start: int, count: int, is_transposed: bool) -> Floats:
    """Return the weights [count, in] of some of a module's outputs."""
    outputs = slice(start, start + count)
    if is_transposed:
        return weight.read((slice(0, weight.shape[0]), outputs)).T.astype(float)
    return weight.read((outputs, slice(0, weight.shape[1]))).astype(float)
