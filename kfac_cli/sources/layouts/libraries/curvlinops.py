"""curvlinops: the state dict of a K-FAC or EK-FAC operator, or of the inverse of one."""

from collections.abc import Iterator

from kfac_cli.choices import DampingMode
from kfac_cli.model.layer import Axis, Entry, Layer, Library
from kfac_cli.model.tree import Node
from kfac_cli.sources.layouts.reader import CORRECTED, LayoutReader, with_absences
from kfac_cli.text import join

SIDES = {"A": "input_covariances", "G": "gradient_covariances"}


def find(tree: Node) -> Iterator[Node]:
    return (node for node in tree.holding(SIDES["A"]) if node[SIDES["G"]])


def read(reader: LayoutReader) -> tuple[Library, list[Layer]]:
    root = reader.root
    # An inverse operator keeps the operator as its `A`.
    inverse = root.parent if root.key == "A" and root.parent["damping"] else Node()

    def part(module: str, side: str) -> Axis:
        cached = inverse[f"inverse_{SIDES[side]}"][module]
        basis = root[f"{SIDES[side]}_eigenvectors"][module]
        return Axis(
            reader.square(root[SIDES[side]][module], name=join(module, side)),
            eigenvectors=reader.square(
                basis if basis.content else cached[0], name=join(module, f"Q{side}")
            ),
            eigenvalues=reader.take(cached[1], name=join(module, f"eigenvalues_{side}")),
            inverse=reader.square(cached, name=join(module, f"inverse_{side}")),
            exponent=-1.0,
            damping=inverse["damping"]["AG".index(side)].number,
        )

    def corrected(module: str) -> Entry | None:
        # With the bias apart, there is one for each parameter, and the weight's is the matrix.
        held = root[CORRECTED][module]
        weight = next((x for x in held if getattr(x.content, "ndim", 0) == 2), held)
        return reader.take(weight, name=join(module, CORRECTED))

    # A model that is itself one layer has the empty name.
    keys = [key + ending for key in SIDES.values() for ending in ("", "_eigenvectors")]
    modules = {module for key in keys for module in root[key].leaves()}
    blocks = [reader.layer(m, part(m, "A"), part(m, "G"), corrected=corrected(m)) for m in modules]
    action = "factors as stored, A per sample and G per example"
    if not any(block.covariances for block in blocks):
        action = "its covariances are empty, as after EKFAC, which keeps only eigenvectors"
    # A module of which only the bias is covered has no A, by design.
    whole = [block for block in blocks if block.axes[0].covariance or block.axes[0].derived]
    whole = (
        with_absences(whole) + [b for b in blocks if b not in whole]
        if root[CORRECTED].children
        else blocks
    )
    return _library(action, inverse), whole


def _library(action: str, inverse: Node) -> Library:
    if (damping := inverse["damping"].number) is None:
        return Library("curvlinops", action)
    mode = DampingMode.PI if inverse["use_heuristic_damping"].value else DampingMode.FACTOR
    mode = DampingMode.EXACT if inverse["use_exact_damping"].value else mode
    action += f"; it records damping {damping:g} in {mode} mode"
    return Library("curvlinops", action, mode, damping, inverse["min_damping"].number or 0.0)
