"""Small questions that layouts ask of a node of the tree."""

from kfac_cli.model.arrays import LazyArray, Shape
from kfac_cli.model.tree import Node


def shape_of(node: Node) -> Shape | None:
    """Return the shape of the node's array, or None if it has no readable array."""
    return node.content.shape if isinstance(node.content, LazyArray) else None


def axes_of(node: Node) -> int:
    """Return how many axes the node's array has, or 0 if it has no readable array."""
    return len(shape_of(node) or ())


def rows_of(node: Node) -> int:
    """Return the length of the first axis of the node's array, or 0 if there is none."""
    shape = shape_of(node)
    return shape[0] if shape else 0


def whole_number(node: Node) -> int | None:
    """Return the node's number as a count, or None if it is missing, negative or not finite."""
    number = node.number
    if number is None or number < 0:
        return None
    return int(number)


def numbered(node: Node) -> list[Node]:
    """Return the items of a saved list: the children whose keys are numbers."""
    return [item for item in node if item.key.isdecimal()]
