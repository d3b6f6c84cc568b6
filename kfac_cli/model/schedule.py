"""How a library keeps its derived arrays in step with its factors, as far as the dump says."""

from typing import NamedTuple


class RefreshSchedule(NamedTuple):
    """The default is a one-off computation: what is derived belongs to the factor as saved.

    An optimiser `lags`. Each step makes L = decay * L + (something positive semi-definite), and
    each refresh derives from T = L / (1 - decay^step) + epsilon I, less the divisor if it is not
    `debiased`. None is what the dump does not record.
    """

    lags: bool = False
    step: int | None = None  # the library's own counter
    period: int | None = None
    start: int = 0  # the step of the first refresh. Later ones fall on multiples of `period`
    decay: float | None = None
    debiased: bool = False
    epsilon: float | None = 0.0
    relative_epsilon: float = 0.0  # of the largest eigenvalue
    scaled: bool = False  # it derives from some multiple of T
    iterative: bool = False  # a refresh only approaches the answer
    from_identity: bool = False  # its averages begin as the identity, and not as zero

    @property
    def begun(self) -> bool:
        """Is it certain that the first refresh has been made?"""
        return not self.lags or self.refreshed_at is not None

    @property
    def refreshed_at(self) -> int | None:
        """The step of the last refresh."""
        if self.step is None or not self.period or self.step < self.start:
            return None
        return max(self.start, self.step - self.step % self.period)

    @property
    def fresh(self) -> bool:
        """Was it derived from the factor as saved?"""
        return not self.lags or (self.step is not None and self.refreshed_at == self.step)

    @property
    def kept(self) -> float:
        """A number c for which L >= c (T - epsilon I), with T as at the last refresh."""
        if not self.lags:
            return 1.0
        if self.scaled or not self.step or self.decay is None or not 0 < self.decay <= 1:
            return 0.0
        then = self.refreshed_at or max(1, self.start)
        divisor = 1 - self.decay**then if self.debiased and self.decay < 1 else 1.0
        return float(self.decay ** max(0, self.step - then) * divisor)
