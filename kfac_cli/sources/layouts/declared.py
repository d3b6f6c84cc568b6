"""A layout that the config declares, by a pattern for each array's path."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from kfac_cli.model.layer import Axis, Layer, Library
from kfac_cli.model.schedule import RefreshSchedule
from kfac_cli.model.tree import Node
from kfac_cli.sources.layouts.optimiser import Parameter, parameters, shape_of
from kfac_cli.sources.layouts.reader import LayoutReader, whole_number
from kfac_cli.text import join

LAYER = "{layer}"


class Declared(NamedTuple):
    """Each sequence has a pattern for each axis of the weight, or none."""

    name: str
    covariance: Sequence[str] = ()
    eigenvectors: Sequence[str] = ()
    eigenvalues: Sequence[str] = ()
    inverse: Sequence[str] = ()
    corrected_eigenvalues: Sequence[str] = ()
    exponent: float | None = None
    fresh: bool = False  # nothing derived is older than its factor

    def find(self, tree: Node) -> Iterator[Node]:
        """Where its paths start, which may be deep in a checkpoint."""
        return (tree[start] for start in self._matches(tree, anywhere=True))

    def read(self, reader: LayoutReader) -> tuple[Library, list[Layer]]:
        root, blocks = reader.root, []
        owners = {p.state.key: p for p in parameters(reader, root)} if root["state"] else {}
        for layer in self._matches(root, anywhere=False).get("", {}):
            home = root[_shared(self.covariance or self._patterns).replace(LAYER, layer)]
            unowned = Parameter(home, Node(), None if layer.isdecimal() else layer)
            blocks.append(self._block(reader, layer, home, owners.get(layer, unowned)))
        return Library(self.name, "as the config declares it"), blocks

    def _block(self, reader: LayoutReader, layer: str, home: Node, parameter: Parameter) -> Layer:
        def at(patterns: Sequence[str], axis: int = 0) -> Node:
            return reader.root[patterns[axis].replace(LAYER, layer)] if patterns else Node()

        axes = range(max(map(len, (self.covariance, self.eigenvectors, self.inverse))))
        parts = [
            Axis(
                reader.matrices(at(self.covariance, axis)),
                eigenvectors=reader.matrices(at(self.eigenvectors, axis)),
                eigenvalues=reader.take(at(self.eigenvalues, axis)),
                inverse=reader.matrices(at(self.inverse, axis)),
                exponent=self.exponent,
            )
            for axis in axes
        ]
        factors = [at(self.covariance, axis) for axis in range(len(self.covariance))]
        corrected = reader.take(at(self.corrected_eigenvalues))
        # A bias, which has only moments, is left out by design.
        vector = any(len(shape_of(node) or ()) == 1 for node in home if home is not reader.root)
        lost = not (corrected or vector or any(node.content for node in factors))
        if len(factors) == 2:  # of a weight [out, in], so the two make a layer
            parts = [replace(parts[1], side="A"), replace(parts[0], side="G")]
        block = parameter.block(
            home,
            parts,
            corrected=corrected,
            schedule=RefreshSchedule(not self.fresh, whole_number(home["step"]), epsilon=None),
            absent=tuple(node.path for node in factors if lost),
        )
        return (
            block if home.path != reader.root.path else replace(block, name=join(home.path, layer))
        )

    @property
    def _patterns(self) -> list[str]:
        roles = self.covariance, self.eigenvectors, self.inverse, self.corrected_eigenvalues
        return [pattern for patterns in roles for pattern in patterns]

    def _matches(self, tree: Node, anywhere: bool) -> dict[str, dict[str, None]]:
        """The layers, by the path that their patterns start at."""
        start, found = "(?:(.*?)/)??" if anywhere else "()", defaultdict[str, dict[str, None]](dict)
        forms = [
            re.compile(start + "(.+)".join(map(re.escape, pattern.split(LAYER))), re.S)
            for pattern in self._patterns
        ]
        for node in tree.walk():
            for form in () if node.children else forms:
                if match := form.fullmatch(tree.path_to(node)):
                    found[match[1] or ""][match[2]] = None
                    break
        return found


def _shared(patterns: Sequence[str]) -> str:
    """The group that holds a layer's arrays, if it has one to itself."""
    head, _, tail = patterns[0].partition(LAYER)
    own = tail.startswith("/") and all(pattern.startswith(head + LAYER) for pattern in patterns)
    return head + LAYER if own else ""
