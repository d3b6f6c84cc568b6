"""Finds every optimiser in a source, in whichever way it was saved."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kfac_cli.model.arrays import LazyArray
from kfac_cli.model.store import Store
from kfac_cli.model.tree import Node
from kfac_cli.sources.layouts.models import PARAMETER
from kfac_cli.sources.layouts.optimisers import by_field, by_parameter
from kfac_cli.sources.layouts.optimisers.ranks import without_other_ranks
from kfac_cli.sources.layouts.optimisers.saved import SavedParameter
from kfac_cli.sources.layouts.reader import LayoutReader, Taken


class Optimisers(NamedTuple):
    """What was found of all the optimisers in a source."""

    parameters: list[SavedParameter]
    # The arrays of their states and the weights of their models. A shape makes none a factor.
    arrays: set[LazyArray]
    sizes: list[int]  # how many parameters each of PyTorch's optimisers has

    def model_names(self) -> dict[LazyArray, str]:
        """Return the name of the parameter that each array of a state, and each weight, is of."""
        names: dict[LazyArray, str] = {}
        for parameter in self.parameters:
            if parameter.model_name:
                nodes = [*parameter.state.values(), parameter.weight or Node()]
                names.update(dict.fromkeys(_arrays_under(nodes), parameter.model_name))
        return names


def find_optimisers(
    store: Store, names: Sequence[str] | None, layouts: Sequence[LayoutReader]
) -> Optimisers:
    """Return the optimisers of `store`.

    `names` are the user's for the parameters, and `layouts` have read the libraries' curvature.
    """
    found = Optimisers([], set(), [])
    known_names = {node: name for reader in layouts for node, name in reader.model_names.items()}
    for root in by_parameter.find(store.tree):
        _add_pytorch(found, store, root, names, known_names)
    for node in store.tree.walk():
        if node.file:
            found.parameters.extend(by_field.megatron_parameters(node))
    found.parameters.extend(by_field.optax_parameters(store.tree))
    for parameter in found.parameters:
        found.arrays.update(_arrays_under([*parameter.state.values(), parameter.weight or Node()]))
    _add_unknown_optax(found, store.tree, layouts)
    return found._replace(parameters=without_other_ranks(found.parameters))


def _add_pytorch(
    found: Optimisers,
    store: Store,
    root: Node,
    names: Sequence[str] | None,
    known_names: Mapping[Node, str],
) -> None:
    reader = LayoutReader(store.address.text, root, root.top, root, Taken(), names)
    found.parameters.extend(by_parameter.read(reader, known_names))
    found.sizes.append(reader.parameter_count)
    for model in reader.models:
        weights = [node for name, node in model.arrays.items() if PARAMETER.search(name)]
        found.arrays.update(_arrays_under(weights))


def _add_unknown_optax(found: Optimisers, tree: Node, layouts: Sequence[LayoutReader]) -> None:
    """Add, as one parameter, each state of optax's in which nothing else has been recognised."""
    taken = _arrays_under([node for reader in layouts for node in reader.taken.nodes])
    for home in by_field.optax_homes(tree):
        arrays = _arrays_under([home])
        has_state = any(array.size > 1 for array in arrays)
        if has_state and arrays.isdisjoint(taken) and arrays.isdisjoint(found.arrays):
            unknown = SavedParameter(home.path, home.path, {"": home}, Node(), home.path, Node())
            found.parameters.append(unknown)
        found.arrays.update(arrays)
        if has_state:
            found.arrays.update(_arrays_under([by_field.weights_near(home)]))


def _arrays_under(nodes: Sequence[Node]) -> set[LazyArray]:
    contents = (inner.content for node in nodes for inner in node.walk())
    return {content for content in contents if isinstance(content, LazyArray)}
