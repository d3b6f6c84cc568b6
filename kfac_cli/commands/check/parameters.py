"""Makes the cases of `check` for the parameters of optimisers."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from kfac_cli.commands.check.excuses import FIRST_STEPS
from kfac_cli.commands.check.state import MeasuredState, measure_state
from kfac_cli.commands.check.subjects import Case, FactorCase, ParameterCase, StatelessCase
from kfac_cli.measuring.jobs import run_each
from kfac_cli.model.arrays import is_square
from kfac_cli.model.layer import Bound, Entry, Layer, Moments
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.options.config import Config
from kfac_cli.report.remarks import Message, Recognised, Remark
from kfac_cli.runtime.workers import Job, Workers
from kfac_cli.sources.selection import Selection
from kfac_cli.text import count, some


class Parameter(NamedTuple):
    """A selected parameter, with those of its moments that are selected."""

    snapshot: Snapshot
    layer: Layer
    moments: Moments
    measured: MeasuredState
    optimiser_size: int  # how many parameters of its optimiser have a state, selected or not

    @property
    def source(self) -> str:
        """What reports call the source that it lies in."""
        return self.snapshot.source


def measure_parameters(
    snapshots: Sequence[Snapshot], selection: Selection, workers: Workers
) -> tuple[list[Parameter], list[Remark]]:
    """Return the selected parameters that have a state, and the errors of those left out."""
    selected: list[Parameter] = []
    jobs: dict[Entry, Job[MeasuredState]] = {}
    for snapshot in snapshots:
        sizes = Counter(optimiser_of(layer) for layer in snapshot.parameters if layer.moments)
        for layer in snapshot.parameters:
            if layer.moments is None:
                continue
            moments = _selected(layer.moments, selection)
            has_curvature = any(map(selection.covers, layer.entries))
            is_bare = moments.absent and moments.counter  # it has lost all but its counter
            if not (moments.judged or moments.rest or has_curvature or is_bare):
                continue
            size = sizes[optimiser_of(layer)]
            selected.append(Parameter(snapshot, layer, moments, MeasuredState(), size))
            if moments.judged:
                lead = moments.judged[0]
                weight = layer.weight if layer.weight and selection.covers(layer.weight) else None
                run = partial(measure_state, moments, weight, layer.schedule.step)
                jobs[lead] = Job(run, lead.array.label)
    states, errors = run_each(jobs, workers, "Reading", reading=True)
    parameters = []
    for parameter in selected:
        if not parameter.moments.judged:
            parameters.append(parameter)
        elif state := states.get(parameter.moments.judged[0]):
            parameters.append(parameter._replace(measured=state))
    return parameters, errors


def _selected(moments: Moments, selection: Selection) -> Moments:
    def kept(entry: Entry | None) -> Entry | None:
        return entry if entry and selection.covers(entry) else None

    return replace(
        moments,
        first=kept(moments.first),
        second=kept(moments.second),
        squares=tuple(filter(selection.covers, moments.squares)),
        master=kept(moments.master),
        counter=kept(moments.counter),
        rest=tuple(filter(selection.covers, moments.rest)),
        peak=kept(moments.peak),
        like_weight=tuple(filter(selection.covers, moments.like_weight)),
        reduced=tuple(filter(selection.covers, moments.reduced)),
    )


def parameter_cases(
    parameters: Sequence[Parameter], factors: Sequence[Case], config: Config
) -> list[ParameterCase]:
    """Return a case for each of `parameters`. `factors` are the cases of all that were measured."""
    traces = _whole_traces(factors)
    sizes = Counter((parameter.source, parameter.layer.group) for parameter in parameters)
    with_first: Counter[tuple[str, str]] = Counter()
    with_second: Counter[tuple[str, str]] = Counter()
    for snapshot, layer, moments, measured, _ in parameters:
        for tally, entry in ((with_first, moments.first), (with_second, moments.second)):
            stats = measured.finite(entry)
            if stats and stats.peak:
                tally[snapshot.source, layer.group] += 1
    wiped = _firsts_of_wiped(parameters)
    cases = []
    for snapshot, layer, moments, measured, _ in parameters:
        names = [layer.name, *(entry.name for entry in (*moments.judged, *layer.entries))]
        group = snapshot.source, layer.group
        case = ParameterCase(
            source=snapshot.source,
            name=layer.name,
            settings=config.settings(names, layer.model_name),
            layer=layer,
            moments=moments,
            measured=measured,
            traces={entry: traces[entry.key] for entry in layer.covariances if entry.key in traces},
            peers_have_first=2 * with_first[group] >= sizes[group],
            peers_have_second=2 * with_second[group] >= sizes[group],
            stands_for_wiped=layer in wiped,
            has_given_name=snapshot.has_given_names,
        )
        cases.append(case)
    return cases


def _firsts_of_wiped(parameters: Sequence[Parameter]) -> set[Layer]:
    """Return the first parameter of each optimiser that is selected whole, and holds only zeros."""
    blank: defaultdict[tuple[str, str], list[Parameter]] = defaultdict(list)
    for parameter in filter(_is_blank_adam, parameters):
        blank[parameter.source, optimiser_of(parameter.layer)].append(parameter)
    return {own[0].layer for own in blank.values() if len(own) == own[0].optimiser_size}


def _is_blank_adam(parameter: Parameter) -> bool:
    """Return whether it is Adam's, is past its first steps, and has zeros for both moments."""
    moments = parameter.moments
    if moments.bound is not Bound.BY_ENTRY or (parameter.layer.schedule.step or 0) <= FIRST_STEPS:
        return False
    both = [parameter.measured.finite(entry) for entry in (moments.first, moments.second)]
    return all(stats is not None and not stats.peak for stats in both)


def _whole_traces(cases: Sequence[Case]) -> Mapping[tuple[str, str], float]:
    """Return the trace of each finite factor by its key. A stack of one counts as that one."""
    traces = {}
    for case in cases:
        if isinstance(case, FactorCase) and case.layer and not case.profile.bad.total:
            for entry in case.layer.covariances:
                is_whole = entry.stack is None or entry.stack.array.shape[0] == 1
                if entry.key == case.key and is_whole:
                    traces[entry.whole.key] = case.profile.trace
    return traces


def stateless_cases(
    snapshots: Sequence[Snapshot], selection: Selection, config: Config
) -> Iterator[StatelessCase]:
    """Yield a case for each group in which some selected parameters have no state."""
    for snapshot in snapshots:
        groups: defaultdict[str, list[Layer]] = defaultdict(list)
        for layer in snapshot.parameters:
            groups[layer.group].append(layer)
        with_state = {optimiser_of(layer) for layer in snapshot.parameters if layer.moments}
        for layers in groups.values():
            stateless = [x for x in layers if x.moments is None and selection.covers(x)]
            if stateless:
                first = stateless[0]
                is_emptied = "beta1" in first.settings and optimiser_of(first) not in with_state
                yield StatelessCase(
                    source=snapshot.source,
                    name=first.name,
                    settings=config.settings([first.name], first.model_name),
                    layer=first,
                    stateless=stateless,
                    group_size=len({layer.owner for layer in layers}),
                    emptied_at=snapshot.step if is_emptied else None,
                )


def on_optimisers(parameters: Sequence[Parameter]) -> Iterator[Remark]:
    """Yield the optimisers that are known, and a note on what was not tested of any that is not."""
    by_source: defaultdict[str, list[Parameter]] = defaultdict(list)
    for parameter in parameters:
        by_source[parameter.source].append(parameter)
    for source, own in by_source.items():
        # A layout has spoken for every parameter of an optimiser in which it found curvature.
        spoken_for = {optimiser_of(x.layer) for x in own if x.layer.entries}
        plain = [x for x in own if not x.layer.entries]
        for library in dict.fromkeys(x.layer.library for x in plain if x.layer.library):
            yield Recognised(source, library.name, library.action)
        # A state is known to lack an array only where its settings identify its optimiser.
        unnamed = [x for x in plain if not (x.layer.library or x.moments.absent)]
        unknown = [x for x in unnamed if optimiser_of(x.layer) not in spoken_for]
        if unknown:
            yield Message("note", f"{source}: {_not_tested(unknown)}")


def optimiser_of(layer: Layer) -> str:
    """Return the path of the optimiser that `layer` belongs to."""
    return layer.group.partition("param_groups")[0]


def _not_tested(parameters: Sequence[Parameter]) -> str:
    text = (
        f"the optimiser of {count(len(parameters), 'parameter')} is unknown, so its moments were "
        "tested only for what holds in every optimiser, and not against Adam's bound."
    )
    rest = [entry for parameter in parameters for entry in parameter.moments.rest]
    if keys := dict.fromkeys(entry.name.rpartition("/")[2] for entry in rest):
        text += f" Its other arrays ({some(keys, 4)}) were only searched for NaN and Inf."
    if any(is_square(entry.array.shape) and entry.array.size > 1 for entry in rest):
        text += " If its square ones are factors, declare its layout in a config."
    return text
