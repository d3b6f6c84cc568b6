"""A layout that the config declares, by a pattern for each array's path."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from kfac_cli.model.layer import Axis, Layer, Library
from kfac_cli.model.schedule import RefreshSchedule
from kfac_cli.model.tree import Node
from kfac_cli.options.patterns import LAYER, Patterns
from kfac_cli.sources.layouts.nodes import axes_of, whole_number
from kfac_cli.sources.layouts.optimiser import Parameter, parameters
from kfac_cli.sources.layouts.reader import LayoutReader
from kfac_cli.text import join


class Declared(Patterns):
    """The Layout that some patterns make."""

    def find(self, tree: Node) -> Iterator[Node]:
        """Yield each node where the patterns' paths start, which may be deep in a checkpoint."""
        for start in self._keys_by_start(tree, anywhere=True):
            yield tree[start]

    def read(self, reader: LayoutReader) -> tuple[Library, list[Layer]]:
        """Return the library, and a layer for each key that fits a pattern from `reader.root`."""
        root = reader.root
        by_key: dict[str, Parameter] = {}
        if root["state"]:
            by_key = {parameter.state.key: parameter for parameter in parameters(reader, root)}
        home_pattern = _own_group(self.covariance or self._patterns)

        layers = []
        for key in self._keys_by_start(root, anywhere=False).get("", []):
            home = root[home_pattern.replace(LAYER, key)]
            parameter = by_key.get(key)
            if parameter is None:
                parameter = Parameter(home, Node(), None if key.isdecimal() else key)
            layers.append(self._layer(reader, key, home, parameter))
        return Library(self.name, "as the config declares it"), layers

    def _layer(self, reader: LayoutReader, key: str, home: Node, parameter: Parameter) -> Layer:
        """Return the layer called `key`. `home` is its own group, or else `reader.root`."""
        root = reader.root
        axes = self._axes(reader, key)
        corrected = reader.take(_node_at(root, self.corrected_eigenvalues, key))

        factors = [root[pattern.replace(LAYER, key)] for pattern in self.covariance]
        has_curvature = corrected is not None or any(node.content for node in factors)
        # A bias, which has only moments, is left out by design.
        is_bias = home is not root and any(axes_of(node) == 1 for node in home)
        absent: tuple[str, ...] = ()
        if not has_curvature and not is_bias:
            absent = tuple(node.path for node in factors)

        schedule = RefreshSchedule(
            lags=not self.fresh, step=whole_number(home["step"]), epsilon=None
        )
        layer = parameter.layer(home, axes, corrected=corrected, schedule=schedule, absent=absent)
        if home.path == root.path:
            return replace(layer, name=join(root.path, key))
        return layer

    def _axes(self, reader: LayoutReader, key: str) -> list[Axis]:
        """Return the axes of the layer called `key`."""
        root = reader.root
        axis_count = max(len(self.covariance), len(self.eigenvectors), len(self.inverse))
        axes = [
            Axis(
                covariance=reader.matrices(_node_at(root, self.covariance, key, index)),
                eigenvectors=reader.matrices(_node_at(root, self.eigenvectors, key, index)),
                eigenvalues=reader.take(_node_at(root, self.eigenvalues, key, index)),
                inverse=reader.matrices(_node_at(root, self.inverse, key, index)),
                exponent=self.exponent,
            )
            for index in range(axis_count)
        ]
        if len(self.covariance) == 2:
            # The weight is [out, in], so its two factors are K-FAC's G and A.
            return [replace(axes[1], side="A"), replace(axes[0], side="G")]
        return axes

    @property
    def _patterns(self) -> list[str]:
        """Return the patterns of which any one shows that a layer is there."""
        return [*self.covariance, *self.eigenvectors, *self.inverse, *self.corrected_eigenvalues]

    def _keys_by_start(self, tree: Node, anywhere: bool) -> dict[str, list[str]]:
        """Return the keys of the layers that fit a pattern, by the path that the pattern starts at.

        Unless it may start `anywhere`, that is only the empty path, which is `tree` itself.
        """
        expressions = [_expression(pattern, anywhere) for pattern in self._patterns]
        keys: dict[str, list[str]] = defaultdict(list)
        for node in tree.walk():
            if node.children:
                continue
            for expression in expressions:
                if match := expression.fullmatch(tree.path_to(node)):
                    start, key = match.group(1, 2)
                    keys[start or ""].append(key)
                    break
        return {start: list(dict.fromkeys(repeated)) for start, repeated in keys.items()}


def _expression(pattern: str, anywhere: bool) -> re.Pattern[str]:
    """Return a regex for `pattern`, whose groups are the path before it and the layer's key."""
    start = "(?:(.*?)/)??" if anywhere else "()"
    literals = [re.escape(text) for text in pattern.split(LAYER)]
    return re.compile(start + "(.+)".join(literals), re.S)


def _node_at(root: Node, patterns: Sequence[str], key: str, axis: int = 0) -> Node:
    """Return the node that an axis's pattern gives for layer `key`, or an empty one if none."""
    if not patterns:
        return Node()
    return root[patterns[axis].replace(LAYER, key)]


def _own_group(patterns: Sequence[str]) -> str:
    """Return the pattern of the group that a layer has to itself, or "" if there is none.

    That is `state/{layer}` for `state/{layer}/L` and `state/{layer}/R`.
    """
    before, _, after = patterns[0].partition(LAYER)
    group = before + LAYER
    if after.startswith("/") and all(pattern.startswith(group) for pattern in patterns):
        return group
    return ""
