"""Plain files: any square matrix may be a factor, and `<layer>/A` pairs with `<layer>/G`."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from kfac_cli.model.arrays import is_square
from kfac_cli.model.layer import Axis, Entry, Layer, Role, Side
from kfac_cli.model.schedule import RefreshSchedule
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.sources.layouts.hessians import misnamed_factors
from kfac_cli.sources.layouts.reader import CORRECTED
from kfac_cli.sources.layouts.symmetry import Form, form_of
from kfac_cli.text import stem

# An array's name is that of its layer, a separator, and its role. The first two may be left out.
LAYER_PREFIX = r"(?:(?P<layer>.*)(?P<separator>[/_.]))?"
FACTOR = re.compile(LAYER_PREFIX + r"(?P<role>[AGag])", re.S)
# An Embedding's A, as a vector.
DIAGONAL_FACTOR = re.compile(LAYER_PREFIX + r"(?P<role>A)_diagonal", re.S)
DERIVED = re.compile(LAYER_PREFIX + rf"(?P<role>(?:Q|eigenvalues_|inverse_)[AG]|{CORRECTED})", re.S)
# The side may also come first, as in `A_fc1`. Some papers and libraries call G `B`.
SIDE_FIRST = re.compile(r"(?P<group>.*/)?(?P<role>[ABG])_(?P<layer>[^/]+)", re.S)
# What follows the side in a name like `A_inv` is no layer's name.
NO_LAYER = re.compile(r"(inv(erse)?|eig[a-z]*|sqrt|root|chol[a-z]*|diag(onal)?|log)([_.].*)?", re.I)
# The spellings of A and G that pair up. Those of one case come first.
PAIRINGS = ("A", "G"), ("a", "g"), ("A", "g"), ("a", "G")
# What PyTorch's optimisers keep for each entry of a weight. Being positive, it can look symmetric.
MOMENTS = re.compile(
    r"(^|/)state/[^/]+/sum$|[/.]((max_)?exp_avg(_sq)?|exp_inf|square_avg|momentum_buffer)$"
)
# SOAP's eigenvectors, where no key `state` stands above them to show its layout.
SOAP_BASIS = re.compile(r"(?P<parameter>.*[/.])Q(?P<axis>[/.]\d+)", re.S)


class LayerKey(NamedTuple):
    """What the names of a layer's arrays start with: `fc1.A` pairs with `fc1.G`, not `fc1_G`."""

    name: str
    separator: str


class LayerRole(NamedTuple):
    """An array's place in a layer of a plain file."""

    layer: LayerKey
    side: str | None  # "A" or "G" for a factor, and None for what is derived from one


# Each layer's arrays by their roles as spelt, such as "a" or "QG".
ArraysByLayer = dict[LayerKey, dict[str, Entry]]


def layer_role(name: str) -> LayerRole | None:
    """Return the place that `name` gives an array, or None if it is in no layer."""
    if match := DERIVED.fullmatch(name):
        return LayerRole(_layer_key(match), side=None)
    if match := FACTOR.fullmatch(name) or DIAGONAL_FACTOR.fullmatch(name):
        return LayerRole(_layer_key(match), side=match["role"].upper())
    return None


def with_layers(snapshot: Snapshot, lone: bool, alone: bool) -> Snapshot:
    """Return `snapshot` with the factors among its `others` moved into layers.

    `lone` says that the source is one bare array, such as a .npy file. Its partner may then be
    another file of the same folder. `alone` says that its address gives it no other array.
    """
    path = snapshot.address.path
    if not path:
        scope = snapshot.source
        default_name = "layer"
    else:
        scope = os.path.dirname(path) + "/" if lone else path
        default_name = stem(os.path.basename(os.path.abspath(scope)))

    plain_layers = _plain_layers(snapshot, scope, alone)
    layers = []
    for layer in (*snapshot.layers, *plain_layers):
        mate = layer.mate or (scope, layer.name, "/")
        layers.append(replace(layer, name=layer.name or default_name, mate=mate))
    taken = {entry for layer in plain_layers for entry in layer.entries}
    others = [entry for entry in snapshot.others if entry not in taken]
    return replace(snapshot, layers=tuple(layers), others=tuple(others))


def _plain_layers(snapshot: Snapshot, scope: str, alone: bool) -> list[Layer]:
    """Return the layers that the snapshot's `others` make. Halves pair up within one `scope`."""
    factors: ArraysByLayer = defaultdict(dict)
    derived: ArraysByLayer = defaultdict(dict)
    unnamed = []
    for entry in snapshot.others:
        if match := _match_derived(entry):
            derived[_layer_key(match)][match["role"]] = entry
        elif match := _match_factor(entry):
            factors[_layer_key(match)][match["role"]] = entry
        else:
            unnamed.append(entry)

    layers = _side_first_layers(unnamed, scope, alone)
    paired = {entry for layer in layers for entry in layer.entries}
    unnamed = [entry for entry in unnamed if entry not in paired]
    if alone:
        layers += [_single(entry) for entry in unnamed if _is_matrix(entry, snapshot.named)]
    else:
        layers += _single_matrices(snapshot, unnamed)

    # A layer's derived arrays go with the first of its pairs, or else with the first of its halves.
    for key, by_role in factors.items():
        pairs, halves = _pair_up(by_role)
        for pair in pairs:
            layers.append(_layer(key.name, pair, derived.pop(key, {})))
        for role, entry in halves.items():
            if not alone and _is_never_a_factor(entry):
                continue
            half = _layer(key.name, {role.upper(): entry}, derived.pop(key, {}))
            presumed = not alone and not half.derived
            layers.append(replace(half, presumed=presumed, mate=(scope, key.name, key.separator)))
    for key, by_role in derived.items():
        layers.append(_layer(key.name, {}, by_role))
    return layers


def _side_first_layers(entries: list[Entry], scope: str, alone: bool) -> list[Layer]:
    """Return a layer for each `A_x` among `entries` that has a `G_x`, or else a `B_x`.

    An array that is `alone` in its source is half a layer, whose other half may be another file.
    """
    by_layer: dict[str, dict[str, Entry]] = defaultdict(dict)
    for entry in entries:
        match = SIDE_FIRST.fullmatch(entry.name)
        if not match or NO_LAYER.fullmatch(match["layer"]):
            continue
        if is_square(entry.array.shape) and not _is_never_a_factor(entry):
            by_layer[(match["group"] or "") + match["layer"]][match["role"]] = entry

    layers = []
    for name, by_role in by_layer.items():
        a = by_role.get("A")
        g = by_role.get("G") or by_role.get("B")
        if alone:
            sides = {side: entry for side, entry in (("A", a), ("G", g)) if entry}
            layers.append(replace(_layer(name, sides, {}), mate=(scope, name, "side first")))
        elif a and g and _can_pair(a, g):
            layers.append(_layer(name, {"A": a, "G": g}, {}))
    return layers


def _can_pair(a: Entry, g: Entry) -> bool:
    """Return whether two square arrays are of one depth, and at least one may be a factor.

    Adapters and state-space models also call their weights A and B, and those are not symmetric.
    """
    if a.array.shape[:-2] != g.array.shape[:-2]:
        return False
    forms = {form_of(a), form_of(g)}
    return Form.SYMMETRIC in forms or Form.ASYMMETRIC not in forms


def _layer_key(match: re.Match[str]) -> LayerKey:
    return LayerKey(match["layer"] or "", match["separator"] or "/")


def _match_derived(entry: Entry) -> re.Match[str] | None:
    """Return the match of a derived array's name, if `entry` also has the shape that it implies."""
    match = DERIVED.fullmatch(entry.name)
    if match is None:
        return None
    array = entry.array
    # Each may have a leading axis as a stack.
    if match["role"] == CORRECTED:
        fits = array.size > 0 and array.ndim in (2, 3)
    elif match["role"].startswith("eigenvalues_"):
        fits = array.size > 0 and array.ndim in (1, 2)
    else:
        fits = is_square(array.shape)
    return match if fits else None


def _match_factor(entry: Entry) -> re.Match[str] | None:
    """Return the match of a factor's name, if `entry` also has the shape that it implies."""
    if is_square(entry.array.shape):
        return FACTOR.fullmatch(entry.name)
    if entry.array.ndim == 1 and entry.array.size > 0:
        return DIAGONAL_FACTOR.fullmatch(entry.name)
    return None


def _pair_up(factors: Mapping[str, Entry]) -> tuple[list[dict[str, Entry]], dict[str, Entry]]:
    """Return the pairs {"A": ..., "G": ...} among one layer's factors, and the factors left over.

    Two stacks pair only if they are of one depth.
    """
    pairs = []
    halves = dict(factors)
    for a, g in PAIRINGS:
        if a not in halves or g not in halves:
            continue
        if halves[a].array.shape[:-2] == halves[g].array.shape[:-2]:
            pairs.append({"A": halves.pop(a), "G": halves.pop(g)})
    return pairs, halves


def _layer(name: str, factors: Mapping[str, Entry], derived: Mapping[str, Entry]) -> Layer:
    """Return the K-FAC layer that has `factors` by their sides, and `derived` by their roles."""

    def axis(side: Side) -> Axis:
        return Axis(
            factors.get(side),
            side,
            eigenvectors=derived.get(f"Q{side}"),
            eigenvalues=derived.get(f"eigenvalues_{side}"),
            inverse=derived.get(f"inverse_{side}"),
            exponent=-1.0,
        )

    return Layer(
        name,
        (axis("A"), axis("G")),
        corrected=derived.get(CORRECTED),
        model_name=name or None,
        # Nothing says what damping an inverse was taken with.
        schedule=RefreshSchedule(epsilon=None),
    )


def _single(entry: Entry) -> Layer:
    """Return a layer whose only array is the factor `entry`."""
    return Layer(entry.name, (Axis(entry),), is_norm=_is_norm_curvature(entry))


def _is_norm_curvature(entry: Entry) -> bool:
    """Return whether `entry` is named and shaped as a norm layer's F: [C, 2, 2] or [C, 1, 1]."""
    return entry.name.rpartition("/")[2] == "F" and entry.array.shape[1:] in ((1, 1), (2, 2))


def _is_matrix(entry: Entry, named: bool) -> bool:
    """Return whether `entry` is square, or is any matrix that the address has `named`."""
    array = entry.array
    return is_square(array.shape) or (named and array.ndim == 2 and array.size > 0)


def _single_matrices(snapshot: Snapshot, entries: list[Entry]) -> list[Layer]:
    """Return a layer for each of `entries` that may be a factor, in a source of several arrays."""
    hessians = misnamed_factors(snapshot)
    has_other_shapes = any(
        entry.array.ndim > 0 and not is_square(entry.array.shape) for entry in snapshot.others
    )
    names = {entry.name for entry in snapshot.others}
    layers = []
    for entry in entries:
        if entry in hessians and not entry.model_name:
            layers.append(_single(entry))
            continue
        if not is_square(entry.array.shape) or _is_never_a_factor(entry):
            continue
        if _is_soap_basis(entry.name, names):
            continue
        is_weight = entry.role is Role.WEIGHT
        # A 1x1 matrix is symmetric whatever it is, so only its name and its company can tell.
        is_scalar = entry.array.size == 1 and not _is_norm_curvature(entry)
        if is_scalar and (is_weight or has_other_shapes):
            continue
        layers.append(replace(_single(entry), presumed=True, is_weight=is_weight))
    return layers


def _is_soap_basis(name: str, names: set[str]) -> bool:
    """Return whether `name` is like `fc.Q.0`, and `names` have its factor `fc.GG.0`."""
    match = SOAP_BASIS.fullmatch(name)
    return match is not None and f"{match['parameter']}GG{match['axis']}" in names


def _is_never_a_factor(entry: Entry) -> bool:
    """Return whether `entry` is a known weight, moments, a mask, or a [C, 1, 1] channel scale."""
    is_channel_scale = entry.array.shape[1:] == (1, 1) and not _is_norm_curvature(entry)
    return (
        is_channel_scale
        or bool(entry.model_name)
        or entry.role is Role.CONSTANT
        or bool(MOMENTS.search(entry.name))
    )
