"""Finds every order of a model's modules that would give an optimiser's groups.

PyTorch lists a module's parameters together, so each module fills one run of slots in every group.
What is unknown is the order of the modules that share a parent. All those orders are tried, but for
the ones that `conventions` rules out.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from kfac_cli.model.arrays import Shape
from kfac_cli.sources.layouts.naming.conventions import predecessors
from kfac_cli.sources.layouts.naming.modules import Module

# The search gives up after this many steps, and this many more for each parameter, which keeps it
# near-linear. The first allows every order of a dozen modules that look alike: 12 * 2**12.
BASE_STEPS = 50_000
STEPS_PER_PARAMETER = 50
# Each step handles a number for every group, and a bit for every child that has no number. With
# more of either than this, a step is no longer quick.
MOST_GROUPS = 64
MOST_NAMED_CHILDREN = 256

# For each group, how many of its slots are filled.
Offsets = tuple[int, ...]


class Slot(NamedTuple):
    """The place of one state."""

    group: int
    position: int


class _Move(NamedTuple):
    """One child put next, with the sets of children that are placed before and after, as bits."""

    before: int
    after: int
    child: Module
    start: Offsets


class _TooManyOrdersError(Exception):
    """The search has used up its steps."""


def arrangements(
    root: Module, slots: Sequence[Sequence[set[Shape]]]
) -> dict[Slot, set[str]] | None:
    """Return the names that each slot has in some order of the modules under `root`.

    `slots` has, for each state of each group, the shapes that it fits. A group has as many slots
    as known members. The result is None if no order fits, or if there are too many to try.
    """
    if len(slots) > MOST_GROUPS:
        return None
    slot_count = sum(len(group) for group in slots)
    search = _Search(slots, BASE_STEPS + STEPS_PER_PARAMETER * slot_count)
    start = (0,) * len(slots)
    try:
        if not search.fits(root, start):
            return None
    except _TooManyOrdersError:
        return None

    names: dict[Slot, set[str]] = defaultdict(set)
    pending = [(root, start)]
    seen = set(pending)
    while pending:
        module, start = pending.pop()
        if not module.children:
            [group] = module.counts
            names[Slot(group, start[group])].add(module.name)
            continue
        placed = {(move.child, move.start) for move in search.moves[module, start]} - seen
        seen |= placed
        pending += placed
    return names


class _Search:
    """Tries modules at places among the slots, and none twice at the same place."""

    def __init__(self, slots: Sequence[Sequence[set[Shape]]], steps: int) -> None:
        self.slots = slots
        self.steps_left = steps
        # For a module at a place, the moves of all the orders of its children that fit there.
        self.moves: dict[tuple[Module, Offsets], list[_Move]] = {}

    def fits(self, module: Module, start: Offsets) -> bool:
        """Return whether some order of `module` fills the slots from `start` on."""
        if not module.children:
            [group] = module.counts
            return module.shape in self.slots[group][start[group]]
        if (module, start) not in self.moves:
            if len(module.children) == 1 or all(key.isdecimal() for key in module.children):
                self.moves[module, start] = self._moves_by_number(module, start)
            else:
                self.moves[module, start] = self._moves_in_any_order(module, start)
        return bool(self.moves[module, start])

    def _moves_by_number(self, module: Module, start: Offsets) -> list[_Move]:
        """Return the moves of a list or of an only child, or none if it does not fit at `start`."""
        moves = []
        for key in sorted(_with_members(module), key=lambda digits: (len(digits), digits)):
            self._step()
            child = module.children[key]
            if not self.fits(child, start):
                return []
            moves.append(_Move(0, 0, child, start))
            start = _after(child, start)
        return moves

    def _moves_in_any_order(self, module: Module, start: Offsets) -> list[_Move]:
        """Return the moves that lie on some way of placing all the children from `start` on."""
        if len(module.children) > MOST_NAMED_CHILDREN:
            raise _TooManyOrdersError
        children = _with_members(module)
        bits = {key: 1 << number for number, key in enumerate(children)}
        before = predecessors(module)
        required = {key: sum(bits.get(earlier, 0) for earlier in before[key]) for key in children}
        moves = []
        ends = {0: start}  # for each set of children that can come first, where it ends
        for _ in children:
            next_ends = {}
            for placed, end in ends.items():
                for key, child in children.items():
                    self._step()
                    if placed & bits[key] or required[key] & ~placed:
                        continue
                    if self.fits(child, end):
                        moves.append(_Move(placed, placed | bits[key], child, end))
                        next_ends[placed | bits[key]] = _after(child, end)
            ends = next_ends

        can_finish = set(ends)
        useful = []
        for move in reversed(moves):
            if move.after in can_finish:
                can_finish.add(move.before)
                useful.append(move)
        return useful

    def _step(self) -> None:
        self.steps_left -= 1
        if self.steps_left < 0:
            raise _TooManyOrdersError


def _after(module: Module, start: Offsets) -> Offsets:
    """Return where `module` ends if it begins at `start`."""
    return tuple(offset + module.counts[group] for group, offset in enumerate(start))


def _with_members(module: Module) -> dict[str, Module]:
    """Return those children of `module` that fill some slots."""
    return {key: child for key, child in module.children.items() if child.counts}
