"""What must hold among a layer's factors, by the way in which its library builds them."""

from typing import NamedTuple


class Laws(NamedTuple):
    """A layout sets one only where the saved keys and settings prove it. By default none holds.

    Shampoo and its kin add G G^T to one factor and G^T G to the other, with the same weight. Both
    have the trace ||G||_F^2, so the factors' traces are equal at every step.
    """

    equal_traces: bool = False
    start: float = 0.0  # each factor began as this multiple of I, and its trace keeps some of that
    # SOAP's second moment averages the same squares in another basis. With one beta for both, its
    # sum is the factors' trace, apart from a first gradient that only the factors may have seen.
    moment_sums_to_trace: bool = False
