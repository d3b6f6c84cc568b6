"""Laplace: a state dict whose `H` lists `[G, A]` for a weight and `[G]` for a bias."""

import math
from collections.abc import Iterator

from kfac_cli.choices import DampingMode
from kfac_cli.model.arrays import LazyArray
from kfac_cli.model.layer import Axis, Layer, Library
from kfac_cli.model.tree import Node
from kfac_cli.sources.layouts.reader import LayoutReader


def find(tree: Node) -> Iterator[Node]:
    for node in tree.holding("H"):
        sides = {x.key for item in _items(node) for x in item if x.content and x.key.isdecimal()}
        if sides and sides <= {"0", "1"}:
            yield node


def read(reader: LayoutReader) -> tuple[Library, list[Layer]]:
    root, blocks, action = reader.root, [], "factors as stored, named by their place in H"
    items, noise, heat = _items(root), root["sigma_noise"].number, root["temperature"].number
    priors, names = _priors(root["prior_precision"], len(items)), reader.named(len(items))
    for i, item in enumerate(items):
        g, a = (reader.square(item[k], name=f"{item.key}/{side}") for k, side in enumerate("GA"))
        parts = (Axis(x, damping=priors[i] if priors else None) for x in (a, g))
        blocks.append(reader.layer(item.key, *parts, model_name=names[i] if names else None))
    divisor = (noise or 1.0) ** 2 * abs(heat or 1.0)
    if priors:
        prior = f"{priors[0]:g}" if len(set(priors)) == 1 else "for each entry of H"
        action += (
            f"; it inverts H{f' / {divisor:.4g}' * (divisor != 1)} + a prior precision ({prior})"
        )
    # The prior precision is added to the product's eigenvalues, which is exact damping.
    return Library("Laplace", action, DampingMode.EXACT, scale=1 / divisor), blocks


def _priors(node: Node, count: int) -> list[float]:
    """One for each entry of H, or none."""
    values = [node.number] * count
    if isinstance(node.content, LazyArray) and node.content.shape == (count,):
        values = node.content.read().tolist()
    usable = [x for x in values if x is not None and 0 <= x < math.inf]
    return usable if len(usable) == count else []


def _items(root: Node) -> list[Node]:
    return [item for item in root["H"] if item.key.isdecimal()]
