"""Optimisers that save a tree for each moment, with a leaf for each parameter: optax, Megatron."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

from kfac_cli.model.tree import Node
from kfac_cli.sources.layouts.optimisers.keys import ADAM, ADAM_KEYS, KNOWN, MASTER, MUON
from kfac_cli.sources.layouts.optimisers.saved import SavedParameter

# `optimizer.state.exp_avg.decoder.layers.0.mlp.linear_fc1.weight`.
MEGATRON_KEY = re.compile(
    r"(?P<prefix>(?:.*\.)?optimizer\.state)\.(?P<field>(?:fp32_)?param|exp_avg(?:_sq)?"
    r"|momentum_buffer)\.(?P<parameter>.+)"
)
# A pickle keeps a NamedTuple's class and its items, and not the names of its fields.
OPTAX_FIELDS = {
    "ScaleByAdamState": ("count", "mu", "nu"),
    "ScaleByAmsgradState": ("count", "mu", "nu", "nu_max"),
    "ScaleByBeliefState": ("count", "mu", "nu"),
    "ScaleByLionState": ("count", "mu"),
    "ScaleByRmsState": ("nu",),
    "ScaleByRssState": ("sum_of_squares",),
    "TraceState": ("trace",),
    "FactoredState": ("count", "v_row", "v_col", "v"),
    "MuonState": ("count", "mu", "ns_coeffs"),
}
# Where JAX's training loops keep the optimiser, and the model.
OPTAX_HOME = re.compile(r"opt(im\w*)?_?state", re.I)
PARAMETER_HOMES = "params", "model"


def megatron_parameters(file: Node) -> Iterator[SavedParameter]:
    """Yield the parameters of Megatron's distributed checkpoint, whose keys put the field first."""
    states: defaultdict[tuple[str, str], dict[str, Node]] = defaultdict(dict)
    for node in file:
        if match := MEGATRON_KEY.fullmatch(node.key):
            field = MASTER[0] if match["field"].endswith("param") else match["field"]
            states[match["prefix"], match["parameter"]][field] = node
    for (prefix, name), state in states.items():
        path = file[f"{prefix}.{name}"].path
        yield SavedParameter(
            path=path,
            owner=path,
            state=state,
            group=Node(),
            group_path=file[prefix].path,
            step=Node(),
            model_name=name,
            weight=file[name] or file[f"model.{name}"] or None,
            method=ADAM if state.keys() - set(MASTER) == ADAM_KEYS else None,
        )


def optax_parameters(file: Node) -> Iterator[SavedParameter]:
    """Yield the parameters of each of optax's transformations under `file` that keeps moments."""
    for node in file.walk():
        fields = _fields(node)
        trees = {key: tree for key, tree in fields.items() if key in KNOWN and tree.arrays}
        if not trees or not _is_optax(node, fields):
            continue
        method = None
        if "ns_coeffs" in fields:
            method = MUON
        elif trees.keys() == {"mu", "nu"}:
            method = "optax's Adam"
        weights = weights_near(node)
        for leaf in next(iter(trees.values())).leaves():
            path = f"{node.path}/{leaf}".strip("/")
            yield SavedParameter(
                path=path,
                owner=path,
                state={key: tree[leaf] for key, tree in trees.items() if tree[leaf]},
                group=Node(),
                group_path=node.path,
                step=fields.get("count") or Node(),
                model_name=leaf.removeprefix("params/").replace("/", ".") or None,
                weight=weights[leaf] or None,
                method=method,
            )


def optax_homes(file: Node) -> Iterator[Node]:
    """Yield the nodes under `file` whose name or class says that they are an optimiser's state."""
    for node in file.walk():
        if node.children and (OPTAX_HOME.fullmatch(node.key) or node.kind.startswith("optax.")):
            yield node


def _fields(node: Node) -> Mapping[str, Node]:
    """Return a state's fields by name, also where they were saved by position."""
    names = OPTAX_FIELDS.get(node.kind.rpartition(".")[2]) if node.kind else None
    if names and len(names) == 1 and names[0] not in node.children:
        return {names[0]: node}  # an object made of one item is read as that item
    if names and "0" in node.children:
        return {name: node[position] for position, name in enumerate(names)}
    return node.children


def _is_optax(node: Node, fields: Mapping[str, Node]) -> bool:
    """Return whether its class, its place or its fields show `node` to be a state of optax's."""
    if node.kind.startswith("optax.") or {"count", "mu", "nu"} <= fields.keys():
        return True
    has_only_such_fields = fields.keys() <= {*KNOWN, "count", "v", "ns_coeffs"}
    in_home = any(OPTAX_HOME.fullmatch(key) for key in node.path.split("/"))
    return has_only_such_fields and (in_home or "ns_coeffs" in fields)


def weights_near(state: Node) -> Node:
    """Return the nearest tree of parameters above `state`, or an empty node."""
    ancestor = state.parent
    while ancestor:
        for key in PARAMETER_HOMES:
            if ancestor[key].arrays:
                return ancestor[key]
        ancestor = ancestor.parent
    return ancestor
