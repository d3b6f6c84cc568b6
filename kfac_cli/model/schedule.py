"""How a library keeps its derived arrays in step with its factors, as far as the dump says."""

from typing import NamedTuple


class RefreshSchedule(NamedTuple):
    """When a library derives inverses or eigenvectors from a factor, and from what exactly.

    The default is a one-off computation: what is derived belongs to the factor as saved.

    An optimiser `lags` instead. Each step updates the factor L, and every so often a refresh
    derives from a matrix T:

        L <- decay * L + (something positive semi-definite)
        T = L / (1 - decay^step) + epsilon I

    The divisor is there only if the library is `debiased`. None is what the dump does not record.
    """

    lags: bool = False  # what is derived may be older than the factor
    step: int | None = None  # the library's own counter
    period: int | None = None  # the steps from one refresh to the next
    start: int = 0  # the step of the first refresh. Later ones fall on multiples of `period`
    decay: float | None = None
    debiased: bool = False
    epsilon: float | None = 0.0
    relative_epsilon: float = 0.0  # a further epsilon, as a share of the largest eigenvalue
    scaled: bool = False  # it derives from some multiple of T
    iterative: bool = False  # a refresh only approaches the answer
    from_identity: bool = False  # its averages begin as the identity, and not as zero
    seeded: bool = False  # a factor is not zero even before any gradient has come
    # How many parameters `step` counts for. One that has no gradient on the step of a refresh
    # misses that refresh, while the others take the counter on.
    shared_by: int = 1

    @property
    def begun(self) -> bool:
        """Return whether it is certain that the first refresh has been made."""
        return not self.lags or self.refreshed_at is not None

    @property
    def refreshed_at(self) -> int | None:
        """Return the step of the last refresh, or None if that is unknown or there has been none.

        With a period of 10, that is step 40 at step 47.
        """
        if self.step is None or not self.period or self.step < self.start:
            return None
        last_multiple = self.step - self.step % self.period
        return max(self.start, last_multiple)

    @property
    def fresh(self) -> bool:
        """Return whether it is certain that what is derived comes from the factor as saved."""
        if not self.lags:
            return True
        return self.step is not None and self.refreshed_at == self.step

    @property
    def kept(self) -> float:
        """Return the share of the last refresh's factor that the saved factor must still contain.

        That is a number c for which L >= c (T - epsilon I), with T as at the last refresh. Since a
        step adds nothing negative, c = decay^age, times the divisor of a `debiased` library.
        It is 0, which says nothing, where the dump records too little.
        """
        if not self.lags:
            return 1.0
        if self.scaled or not self.step or self.decay is None or not 0 < self.decay <= 1:
            return 0.0
        # If the last refresh is unknown, the earliest that it can have been gives a safe bound.
        refreshed_at = self.refreshed_at or max(1, self.start)
        age = max(0, self.step - refreshed_at)
        share = float(self.decay**age)
        if self.debiased and self.decay < 1:
            share *= 1 - self.decay**refreshed_at
        return share
