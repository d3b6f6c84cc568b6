"""Laplace: a state dict whose `H` lists `[G, A]` for a weight and `[G]` for a bias."""

import math
from collections.abc import Iterator

from kfac_cli.choices import DampingMode
from kfac_cli.model.arrays import LazyArray
from kfac_cli.model.layer import Axis, Layer, Library
from kfac_cli.model.tree import Node
from kfac_cli.sources.layouts.nodes import numbered
from kfac_cli.sources.layouts.reader import LayoutReader


def find(tree: Node) -> Iterator[Node]:
    """Yield each state dict whose `H` is a list of lists of one or two arrays."""
    for node in tree.holding("H"):
        positions: set[str] = set()
        for item in numbered(node["H"]):
            positions.update(factor.key for factor in numbered(item) if factor.content)
        if positions and positions <= {"0", "1"}:
            yield node


def read(reader: LayoutReader) -> tuple[Library, list[Layer]]:
    """Return the library, and a layer for each item of `H`, named by its position."""
    items = numbered(reader.root["H"])
    priors = _priors(reader.root["prior_precision"], len(items))
    names = reader.names_for(len(items))

    layers = []
    for index, item in enumerate(items):
        prior = priors[index] if priors else None
        g = Axis(reader.square(item[0], name=f"{item.key}/G"), damping=prior)
        a = Axis(reader.square(item[1], name=f"{item.key}/A"), damping=prior)
        layers.append(reader.layer(item.key, a, g, model_name=names[index] if names else None))
    return _library(reader.root, priors), layers


def _library(root: Node, priors: list[float]) -> Library:
    """Return the library, which inverts H / (sigma_noise^2 temperature) + prior_precision I."""
    noise = root["sigma_noise"].number or 1.0
    temperature = root["temperature"].number or 1.0
    divisor = noise**2 * abs(temperature)

    action = "factors as stored, named by their place in H"
    if priors:
        curvature = "H" if divisor == 1 else f"H / {divisor:.4g}"
        prior = f"{priors[0]:g}" if len(set(priors)) == 1 else "for each entry of H"
        action += f"; it inverts {curvature} + a prior precision ({prior})"
    # The prior precision is added to the product's eigenvalues, which is exact damping.
    return Library("Laplace", action, DampingMode.EXACT, scale=1 / divisor)


def _priors(node: Node, count: int) -> list[float]:
    """Return a prior precision for each of the `count` items of H, or nothing if one is unusable.

    `node` holds one number for them all, or a vector [count].
    """
    values = [node.number] * count
    if isinstance(node.content, LazyArray) and node.content.shape == (count,):
        values = node.content.read().tolist()
    usable = [value for value in values if value is not None and 0 <= value < math.inf]
    return usable if len(usable) == count else []
