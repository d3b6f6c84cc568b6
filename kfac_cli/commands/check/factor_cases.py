"""Makes the cases of `check` from the factors' measurements."""

import math
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from kfac_cli.commands.check.settings import factor_names, factor_settings
from kfac_cli.commands.check.subjects import (
    ArrayCase,
    Case,
    FactorCase,
    LayerCase,
    StackCase,
    WeightCase,
)
from kfac_cli.measuring.meant import unmeant_values
from kfac_cli.model.arrays import is_square
from kfac_cli.model.layer import Entry
from kfac_cli.numerics.finite import BadValues
from kfac_cli.numerics.spectra.measurements import Measurements
from kfac_cli.numerics.spectra.profile import WEIGHT_ASYMMETRY, Profile
from kfac_cli.options.config import Config
from kfac_cli.options.settings import Settings
from kfac_cli.sources.factors import Factor, Found


@dataclass(frozen=True)
class FactorCases:
    """All that the factors' cases are made of, but for the measurements."""

    found: Found
    config: Config
    corrected: Container[Entry | None]  # the EK-FAC eigenvalues that stand for their layers
    settings: Mapping[Factor, Settings]
    samples: Mapping[Factor, int] = field(default_factory=dict)  # the counts saved beside some

    def given(self, measured: Mapping[Factor, Measurements]) -> list[Case]:
        """Return a case for each measured matrix, then for each whole stack and each layer."""
        stacks: defaultdict[Entry, list[Factor]] = defaultdict(list)
        for factor in measured:
            stacks[factor.entry.whole].append(factor)
        matrices: dict[Factor, Case] = {}
        for members in stacks.values():
            skewed = _is_skewed([measured[factor].profile for factor in members])
            for factor in members:
                matrices[factor] = self._matrix(factor, measured[factor], skewed)
        factors = {f: case for f, case in matrices.items() if isinstance(case, FactorCase)}
        _excuse_dead_pieces(factors)
        if not factors:
            matrices = {factor: _as_array(case) for factor, case in matrices.items()}
        return [*matrices.values(), *self._stacks(stacks, factors), *self._layers(factors)]

    def _matrix(self, factor: Factor, measured: Measurements, in_skewed_stack: bool) -> Case:
        """Return the case of one matrix: a factor's, unless its values show that it is none."""
        entry, layer = factor.entry, factor.layer
        profile = measured.profile
        source, name = entry.key
        settings = self.settings[factor]
        is_mask = layer.presumed and profile.bad.total and not unmeant_values(entry).total
        if is_mask:
            return ArrayCase(
                source=source, name=name, settings=settings, dtype=profile.dtype, bad=BadValues()
            )
        looks_like_weight = layer.presumed and (in_skewed_stack or _is_skewed([profile]))
        if layer.is_weight or looks_like_weight or not is_square(profile.shape):
            return WeightCase(
                source=source, name=name, settings=settings, layer=layer, profile=profile
            )
        return FactorCase(
            source=source,
            name=name,
            settings=settings,
            layer=layer,
            measured=measured,
            samples=self.samples.get(factor),
            stacked=entry.stack is not None,
            judged_as_layer=layer.corrected in self.corrected,
        )

    def _stacks(
        self, stacks: Mapping[Entry, list[Factor]], cases: Mapping[Factor, FactorCase]
    ) -> Iterator[StackCase]:
        """Yield a case for each stack whose members are all selected, and all factors."""
        for whole, members in stacks.items():
            first = members[0]
            member_cases = [cases[factor] for factor in members if factor in cases]
            if first.entry.stack and len(member_cases) == whole.array.shape[0]:
                is_empty = not any(case.profile.frobenius for case in member_cases)
                for case in member_cases:
                    case.in_empty_stack = is_empty
                yield StackCase(
                    source=whole.source,
                    name=whole.name,
                    settings=factor_settings(self.config, first, [whole.name]),
                    layer=first.layer,
                    members=member_cases,
                )

    def _layers(self, cases: Mapping[Factor, FactorCase]) -> Iterator[LayerCase]:
        """Yield a case for each G (x) A that has eigenvalues, and tell its factors of it."""
        factors = {factor.entry: factor for factor in cases}
        for layer in self.found.layers:
            if layer.a not in factors or layer.g not in factors:
                continue
            a, g = factors[layer.a], factors[layer.g]
            sides = cases[a], cases[g]
            if any(side.judged_as_layer or not side.measured.extremes for side in sides):
                continue
            settings = factor_settings(self.config, a, factor_names(a) + factor_names(g))
            # Where A and G are given different limits, the stricter holds for their layer.
            limits = [side.settings.max_condition for side in sides if side.settings.max_condition]
            case = LayerCase(
                source=layer.a.source,
                name=layer.name,
                settings=settings._replace(max_condition=min(limits, default=None)),
                layer=layer,
                a=cases[a],
                g=cases[g],
            )
            for side in sides:
                side.within = case
                side.judged_as_layer = case.is_inverted
            yield case


def _as_array(case: Case) -> Case:
    """Return the case of an ordinary array for a matrix that is named as a weight and is one.

    In a model with no factor beside it, nothing suggests that it was meant for one.
    """
    if not (isinstance(case, WeightCase) and case.layer and case.layer.is_weight):
        return case
    return ArrayCase(
        source=case.source,
        name=case.name,
        settings=case.settings,
        dtype=case.profile.dtype,
        bad=case.profile.bad,
        owner=case.model_name,
    )


def _is_skewed(profiles: Sequence[Profile]) -> bool:
    """Return whether these matrices, taken together, are as far from symmetric as weights are.

    A few small members of a stack of weights are nearly symmetric by chance.
    """
    skew = math.hypot(*(profile.asymmetry * profile.frobenius for profile in profiles))
    return skew > WEIGHT_ASYMMETRY * math.hypot(*(profile.frobenius for profile in profiles))


def _excuse_dead_pieces(cases: Mapping[Factor, FactorCase]) -> None:
    """Mark as `stacked` each piece of a parameter that gets no gradient while another piece does.

    Such a piece is only dead units.
    """
    alive = [f for f, case in cases.items() if f.layer.owner and case.profile.frobenius]
    alive_pieces = {factor.layer for factor in alive}
    alive_owners = {(factor.entry.source, factor.layer.owner) for factor in alive}
    for factor, case in cases.items():
        if factor.layer not in alive_pieces and (case.source, factor.layer.owner) in alive_owners:
            case.stacked = True
