"""Which sources, arrays, factors and layers a command works on."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kfac_cli.arrays import LazyArray, Member
from kfac_cli.choices import DampingMode
from kfac_cli.core.survey import is_square
from kfac_cli.errors import KfacError, SourceError
from kfac_cli.io.address import resolve
from kfac_cli.io.contents import NotNumbers, Unreadable
from kfac_cli.io.folder import stem
from kfac_cli.io.layouts import Entry
from kfac_cli.io.source import Source, open_address
from kfac_cli.limits import MAX_ARRAYS
from kfac_cli.report import Report
from kfac_cli.text import count, dims, matches, natural, some

ROLE = re.compile(r"(?:(?P<layer>.*)(?P<mark>[/_.]))?(?P<role>[AGag])", re.S)
# What PyTorch's optimisers keep for each entry of a weight. Being positive, it can look symmetric.
MOMENTS = re.compile(
    r"(^|/)state/[^/]+/((max_)?exp_avg(_sq)?|exp_inf|square_avg|momentum_buffer|sum)$"
)


class Selection(NamedTuple):
    select: Sequence[str] = ()
    exclude: Sequence[str] = ()
    raw: bool = False
    precision: str | None = None

    def keeps(self, *names: str) -> bool:
        """Is the array that goes by any of `names` selected?"""
        return (not self.select or matches(self.select, names)) and not matches(self.exclude, names)

    def covers(self, entry: Entry, *aliases: str) -> bool:
        """As `keeps`, and also for a broken file or link in which a selected array might lie."""
        names = entry.name, *aliases
        if isinstance(entry.array, Unreadable) and entry.array.container:
            starts = [re.split(r"[*?[]", glob.lstrip("/"))[0] for glob in self.select]
            inside = [f"{name}/" for name in names]
            if any(s.startswith(name) or name.startswith(s) for s in starts for name in inside):
                return not matches(self.exclude, names)
        return self.keeps(*names)

    def nothing_matched(self, sources: Sequence[Source], what: str) -> SourceError:
        flags = [f"--select {glob}" for glob in self.select]
        flags += [f"--exclude {glob}" for glob in self.exclude]
        where = some(source.text for source in sources)
        problem = f"no {what} in {where} matched {' '.join(flags)}" if flags else ""
        detail = f"It holds {sources[0].listing()}."
        if sources[0].layouts and not sources[0].subjects:
            layout = sources[0].layouts[0]
            detail = f"It is a {layout.name} dump: {layout.action}. --raw shows what is stored."
        return SourceError(f"{problem or f'found no {what} in {where}'}. {detail}")


class Factor(NamedTuple):
    source: Source
    entry: Entry  # for a member of a stack, the stack
    name: str
    array: LazyArray
    trusted: bool  # known to be meant as a factor, so never taken for a weight

    @property
    def stacked(self) -> bool:
        return self.entry.array.ndim == 3

    @property
    def key(self) -> tuple[str, str]:
        return self.source.text, self.name

    @property
    def mode(self) -> DampingMode:
        """Its library's damping mode."""
        return self.entry.layout.mode if self.entry.layout else DampingMode.FACTOR


class Pair(NamedTuple):
    """A layer."""

    name: str
    a: Factor
    g: Factor


class Found(NamedTuple):
    factors: list[Factor]
    layers: list[Pair]
    others: list[tuple[Source, Entry]]  # selected numeric arrays that are not factors
    halves: list[Factor]  # selected factors whose partner is not

    def warn_of_halves(self, damps_layers: Callable[[Factor], bool], report: Report) -> None:
        if names := [factor.name for factor in self.halves if damps_layers(factor)]:
            report.warnings.append(
                f"{some(names)}: the other factor of the layer is not selected, so this one is "
                "taken alone, as M + L I."
            )


def open_sources(texts: Sequence[str], raw: bool, report: Report) -> list[Source]:
    """Open what can be opened. The rest become errors in `report`."""
    sources = []
    for text in dict.fromkeys(texts):
        try:
            addresses = resolve(text)
        except KfacError as error:
            report.errors.append(str(error))
            continue
        for address in addresses:
            try:
                sources.append(open_address(address, raw))
            except KfacError as error:
                report.errors.append(str(error))
    describe(sources, report)
    return sources


def describe(sources: Sequence[Source], report: Report) -> None:
    """Put the sources' layouts, and what was done to their arrays, in `report`."""
    for source in sources:
        report.notes += source.notes
        for layout in dict.fromkeys(source.layouts):
            report.layouts.append((source.text, layout.name, layout.action))


def note_passed_over(report: Report, source: Source, names: Sequence[str], why: str) -> None:
    if names:
        what = count(len(names), "array")
        report.notes.append(f"{source.text}: passed over {what} ({why}): {some(names, 3)}.")


def find_factors(
    sources: Sequence[Source], selection: Selection, report: Report, by_layer: bool = False
) -> Found:
    """The selected factors and layers. With `by_layer`, a glob may also match a layer's name."""
    candidates = [(s, e) for s in sources for e in s.entries if _is_factor(s, e)]
    layers = _pair_entries([c for c in candidates if is_square(c[1].array.shape)])
    paired = {id(entry) for _, *sides in layers for _, entry in sides}
    alone = {id(source) for source in sources if len(source.subjects) == 1}
    members: dict[int, list[Factor]] = {}
    for source, entry in candidates:
        trusted = bool(entry.layout) or id(entry) in paired or id(source) in alone
        if trusted or not _is_parameter(entry):
            members[id(entry)] = _members(source, entry, trusted)

    pairs, aliases = [], defaultdict[tuple[str, str], list[str]](list)
    for layer, (_, a), (_, g) in layers:
        for k, sides in enumerate(zip(members[id(a)], members[id(g)], strict=False)):
            pairs.append(Pair(f"{layer}/{k}" if sides[0].stacked else layer, *sides))
            for side in sides if by_layer else ():
                aliases[side.key] += [layer, pairs[-1].name]
    factors = []
    for factor in (factor for group in members.values() for factor in group):
        if not selection.covers(factor.entry, factor.name, *aliases[factor.key]):
            continue
        if isinstance(factor.array, Unreadable):
            report.errors.append(str(factor.array.error()))
        else:
            factors.append(factor)
    kept = {factor.key for factor in factors}
    others = [
        (source, entry)
        for source in sources
        for entry in source.entries
        if id(entry) not in members and selection.covers(entry)
    ]
    halves = [
        x for _, a, g in pairs for x, y in ((a, g), (g, a)) if x.key in kept and y.key not in kept
    ]
    return Found(factors, [p for p in pairs if {p.a.key, p.g.key} <= kept], others, halves)


def require_factors(
    sources: Sequence[Source], selection: Selection, report: Report, by_layer: bool = False
) -> Found:
    """As `find_factors`, with a note on what is passed over, and an error if nothing is left."""
    found = find_factors(sources, selection, report, by_layer)
    for source in sources:
        others = [entry.name for owner, entry in found.others if owner is source]
        note_passed_over(report, source, others, "not factors")
        if by_layer:
            paired = {side.key for pair in found.layers for side in pair[1:]}
            lone = [f.name for f in found.factors if f.source is source and f.key not in paired]
            note_passed_over(report, source, lone, "factors with no partner")
    what = "layer (a pair <layer>/A and <layer>/G)" if by_layer else "factor (a square matrix)"
    if not (found.layers if by_layer else found.factors) and not report.errors:
        raise selection.nothing_matched(sources, what)
    # One source with no factors must not hide behind another that has some.
    report.errors += [
        str(Selection().nothing_matched([source], "factor (a square matrix)"))
        for source in sources
        if not any(_is_factor(source, entry) for entry in source.entries) and not source.lone
    ]
    return found


def _is_factor(source: Source, entry: Entry) -> bool:
    """An unreadable array counts unless its shape rules it out, so that its error is shown."""
    array = entry.array
    if entry.beside or isinstance(array, NotNumbers):
        return False
    if isinstance(array, Unreadable) and (not array.shape_known or len(source.subjects) == 1):
        return True
    return is_square(array.shape) or (source.named and array.ndim == 2 and array.size > 0)


def _is_parameter(entry: Entry) -> bool:
    """Square, yet known to be no factor: an optimiser's moments, or a [C, 1, 1] channel scale."""
    return bool(MOMENTS.search(entry.name)) or entry.array.shape[1:] == (1, 1)


def _members(source: Source, entry: Entry, trusted: bool) -> list[Factor]:
    array = entry.array
    if array.ndim == 3 and array.shape[0] > MAX_ARRAYS and not isinstance(array, Unreadable):
        array = Unreadable(f"a stack of {dims(array.shape)} is past the limit of {MAX_ARRAYS:,}.")
        array.label = entry.array.label
    if array.ndim != 3 or isinstance(array, Unreadable):
        return [Factor(source, entry, entry.name, array, trusted)]
    return [
        Factor(source, entry, f"{entry.name}/{k}", Member(array, k), trusted)
        for k in range(array.shape[0])
    ]


Located = tuple[Source, Entry]


def _pair_entries(candidates: Sequence[Located]) -> list[tuple[str, Located, Located]]:
    """(layer, A, G) for each pair. Lone files pair with others in their folder."""
    groups: dict[tuple[str, str, str], dict[str, Located]] = defaultdict(dict)
    for source, entry in candidates:
        if named := ROLE.fullmatch(entry.name):
            path = source.address.path
            scope = os.path.dirname(path) + "/" if source.lone else path
            groups[scope, named["layer"] or "", named["mark"]][named["role"]] = source, entry
    layers = []
    for (scope, layer, _), sides in groups.items():
        for a, g in ("AG", "ag", "Ag", "aG"):
            if {a, g} <= set(sides) and sides[a][1].array.shape[:-2] == sides[g][1].array.shape[
                :-2
            ]:
                name = layer or stem(os.path.basename(os.path.abspath(scope)))
                layers.append((name, sides.pop(a), sides.pop(g)))
    order = {id(source): i for i, (source, _) in enumerate(candidates)}
    return sorted(layers, key=lambda found: (order[id(found[1][0])], natural(found[0])))


def layer_arrays(source: Source) -> tuple[Entry, Entry]:
    """A and G of the one layer that `source` must hold."""
    for entry in source.subjects:
        if isinstance(entry.array, Unreadable) and ROLE.fullmatch(entry.name):
            raise entry.array.error()
    layers = _pair_entries([(source, e) for e in source.subjects if is_square(e.array.shape)])
    if len(layers) > 1:
        raise SourceError(
            f"{source.text} holds {len(layers)} layers ({some(x[0] for x in layers)}), but one is "
            f"needed. Name it, as in {source.address.path}:{layers[0][0]}, or give A and G."
        )
    if not layers:
        raise Selection().nothing_matched([source], "layer (a pair <layer>/A and <layer>/G)")
    return layers[0][1][1], layers[0][2][1]
