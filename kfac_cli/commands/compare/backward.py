"""What the factors show together when the forward passes agree and the backward passes do not."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kfac_cli.commands.compare.context import Contexts
from kfac_cli.commands.compare.hints.samples import ExtraSamples, LowRank, agree_in_some_directions
from kfac_cli.commands.compare.hints.scaled import Scaled
from kfac_cli.commands.compare.hints.streaming import Bias, Rounding
from kfac_cli.commands.compare.judge import Outcome
from kfac_cli.commands.compare.pair import ArrayPair
from kfac_cli.commands.compare.settings import attributes
from kfac_cli.model.arrays import LazyArray, upper_tiles
from kfac_cli.model.layer import Entry
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.numerics.differences.comparison import Comparison

EMPIRICAL, EXACT, SAMPLED = "empirical", "exact", "sampled"
# curvlinops' `fisher_type`. With its `forward-only` there is no backward pass, and G is I.
CURVLINOPS_TYPES = {"empirical": EMPIRICAL, "type-2": EXACT, "mc": SAMPLED}
# The hints that another backward pass can bring about. The rest are faults of how G was stored.
OF_A_BACKWARD_PASS = None, Scaled.name, LowRank.name, ExtraSamples.name
# The noise is predicted for Gaussian gradients. A kurtosis ten times theirs makes it about this
# many times larger.
NOISE_LEEWAY = 3

CAUSES = (
    "Every A agrees and every G differs, so the backward pass differs. What does that: the "
    "Fisher's type, the loss's reduction, a loss scale, shifted labels, or dropout after the last "
    "layer compared."
)
IN_G_ALONE = (
    "one side's G holds all the other's samples and more, though A agrees: usually positions that "
    "only one side's loss counts, such as a prompt, or padding that is masked in A alone."
)


class Fishers(NamedTuple):
    """The type of Fisher that each source records: empirical, exact, sampled, or None."""

    actual: str | None
    expected: str | None

    @property
    def differ(self) -> bool:
        """Whether both record a type, and not the same."""
        return None not in self and self.actual != self.expected


class Backward:
    """The outcomes of two sources' A and G, and what the sources record of their Fishers."""

    def __init__(
        self, actual: Snapshot, expected: Snapshot, outcomes: Sequence[Outcome], contexts: Contexts
    ) -> None:
        self._snapshots = actual, expected
        self._contexts = contexts
        paired = [outcome for outcome in outcomes if outcome.actual and outcome.expected]
        a = [x for x in paired if contexts.side(x.actual, x.expected) == "A"]
        g = [x for x in paired if contexts.side(x.actual, x.expected) == "G"]
        self._g = [outcome for outcome in g if _differs_as_gradients_would(outcome)]
        every_a_agrees = bool(a) and all(map(_has_the_same_inputs, a))
        self._differs = every_a_agrees and bool(g) and len(self._g) == len(g)
        self._fishers = Fishers(
            _recorded_fisher(actual, [x.actual for x in self._g if x.actual]),
            _recorded_fisher(expected, [x.expected for x in self._g if x.expected]),
        )

    def revised(self, outcome: Outcome) -> Outcome:
        """Return `outcome`, less a hint that blames its samples for the backward pass.

        One Fisher is often larger than another in every direction, as if it had more samples.
        """
        if outcome.agreement.hint != ExtraSamples.name or outcome not in self._g:
            return outcome
        if self._fishers.differ:
            return outcome.without_hint()
        if not self._differs:
            return outcome
        if SAMPLED in self._fishers or not self._shares_samples(outcome):
            return outcome.without_hint()
        return outcome._replace(agreement=outcome.agreement._replace(cause=IN_G_ALONE))

    def _shares_samples(self, outcome: Outcome) -> bool:
        """Return whether more than its sign says that one G has the other's samples."""
        if self._fishers in ((EMPIRICAL, EMPIRICAL), (EXACT, EXACT)):
            return True
        if not (outcome.actual and outcome.expected and outcome.tolerance):
            return False
        pair = ArrayPair(
            outcome.actual.array,
            outcome.expected.array,
            Comparison(outcome.tolerance),
            outcome.agreement,
            self._contexts.of(outcome.actual, outcome.expected),
        )
        return all(map(agree_in_some_directions, pair.differing_matrices))

    def _counts(self, outcome: Outcome) -> list[float]:
        """Return the counts of samples that are recorded for a pair: none, one or two."""
        counts = []
        for entry, snapshot in zip(
            (outcome.actual, outcome.expected), self._snapshots, strict=True
        ):
            count = self._contexts.count(entry, snapshot) if entry else None
            if count:
                counts.append(count)
        return counts

    def lines(self, revised: Sequence[Outcome]) -> list[str]:
        """Return the report's lines on the backward pass, given all the `revised` outcomes."""
        lines = [CAUSES] if self._differs else []
        if self._differs or self._fishers.differ:
            lines += self._type_lines()
        names = {outcome.name for outcome in self._g}
        is_explained = any(x.agreement.hint for x in revised if x.name in names)
        if self._differs and not is_explained:
            lines += self._noise_lines()
        return lines

    def _type_lines(self) -> list[str]:
        actual, expected = self._fishers
        if self._fishers.differ:
            return [f"The Fisher's type differs: actual records {actual}, and expected {expected}."]
        if actual and expected:
            return [f"Both record the {actual} Fisher."]
        if actual:
            return [f"Actual records the {actual} Fisher, and expected records no type."]
        if expected:
            return [f"Expected records the {expected} Fisher, and actual records no type."]
        return []

    def _noise_lines(self) -> list[str]:
        """Return a line on sampling noise, if the records or the differences' size point to it."""
        if EMPIRICAL in self._fishers or self._fishers == (EXACT, EXACT):
            return []
        ratios = [self._over_noise(outcome) for outcome in self._g]
        known = [ratio for ratio in ratios if ratio is not None]
        # Where an example's positions average its noise out, a G differs by less than predicted.
        fits = bool(known) and 1 / NOISE_LEEWAY <= max(known) <= NOISE_LEEWAY
        if SAMPLED not in self._fishers:
            if not fits:
                return []
            return [
                "The G differ by about the noise between two draws of a sampled Fisher, as the "
                "empirical one of an untrained model also does. If one is sampled, draw it again "
                "to see how far it moves."
            ]
        line = "A sampled Fisher differs by noise from another draw, and from the exact one."
        if fits:
            line += " These differences are of that size."
        elif known and max(known) > NOISE_LEEWAY:
            line += (
                f" These differences are up to {max(known):.0f} times that of Gaussian gradients: "
                "a few large gradients do that, and so does another fault."
            )
        return [f"{line} To rule noise out, use the exact or the empirical Fisher on both sides."]

    def _over_noise(self, outcome: Outcome) -> float | None:
        """Return a G's error over that of two draws, or None if no count is recorded.

        Two means of g g^T over n Gaussian samples are sqrt(2 (tr(G)^2 + ||G||^2) / n) apart,
        and the logs of their traces at most 2 / sqrt(n). It takes both, since a G that is far too
        small has a relative error of only 1.
        """
        counts = self._counts(outcome)
        agreement = outcome.agreement
        if not (counts and outcome.actual and outcome.expected and agreement.expected_rms):
            return None
        g = outcome.expected.array
        if g.ndim != 2:
            return None
        norm = agreement.expected_rms * math.sqrt(g.size)
        trace = _trace(g)
        actual_trace = _trace(outcome.actual.array)
        if min(trace, actual_trace) <= 0:
            return None
        noise = math.hypot(trace / norm, 1) * math.sqrt(2 / min(counts))
        of_entries = (agreement.relative_error or 0.0) / noise
        of_traces = abs(math.log(actual_trace / trace)) * math.sqrt(min(counts)) / 2
        return max(of_entries, of_traces)


def _has_the_same_inputs(outcome: Outcome) -> bool:
    """Return whether an A agrees, but for a bias column or rounding."""
    return outcome.agreement.passed or outcome.agreement.hint in (Bias.name, Rounding.name)


def _differs_as_gradients_would(outcome: Outcome) -> bool:
    return outcome.agreement.status == "different" and outcome.agreement.hint in OF_A_BACKWARD_PASS


def _trace(matrix: LazyArray) -> float:
    """Return the trace of a square matrix, of which only the tiles on the diagonal are read."""
    tiles = [tile for tile in upper_tiles(matrix.shape[0]) if tile[0] == tile[1]]
    return sum(float(np.trace(matrix.read(tile), dtype=np.float64)) for tile in tiles)


def _recorded_fisher(snapshot: Snapshot, factors: Sequence[Entry]) -> str | None:
    """Return the one type of Fisher that a source records for all of `factors`, or else None."""
    if not factors:
        return None
    settings = snapshot.settings()
    if "fisher_type" in settings.get("curvlinops", {}):
        return CURVLINOPS_TYPES.get(str(settings["curvlinops"]["fisher_type"]))
    if "use_empirical_fisher" in settings.get("kronfluence", {}):
        return EMPIRICAL if settings["kronfluence"]["use_empirical_fisher"] else SAMPLED
    types = {str(attributes(snapshot, factor).get("fisher")) for factor in factors}
    if len(types) == 1 and types <= {EMPIRICAL, EXACT, SAMPLED}:
        return types.pop()
    return None
