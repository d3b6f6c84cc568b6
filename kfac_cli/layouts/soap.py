"""SOAP, the original and pytorch_optimizer's: `state/<i>/{GG,Q}/<axis>` and `exp_avg_sq`."""

from collections.abc import Iterator

from kfac_cli.layouts.claim import Claim, whole_number
from kfac_cli.layouts.optimiser import Parameter, numbered, parameters, states_with
from kfac_cli.model.blocks import Block, Library, Part
from kfac_cli.model.tree import Node
from kfac_cli.model.upkeep import Upkeep

LIBRARY = Library("SOAP", "the GG matrices as stored; Q holds eigenvectors")


def find(tree: Node) -> Iterator[Node]:
    return states_with(tree, lambda state: any(node.content for node in numbered(state["GG"])))


def read(claim: Claim) -> tuple[Library, list[Block]]:
    blocks = []
    for parameter in parameters(claim, claim.root):
        state = parameter.state
        parts = [
            Part(claim.square(node), eigenvectors=claim.square(state["Q"][node.key]))
            for node in numbered(state["GG"])
        ]
        corrected = claim.take(state["exp_avg_sq"]) if state["GG"] else None
        blocks.append(parameter.block(state, parts, corrected=corrected, upkeep=_upkeep(parameter)))
    return LIBRARY, blocks


def _upkeep(parameter: Parameter) -> Upkeep:
    state, group = parameter.state, parameter.group
    step = whole_number(state["step"])
    if step is None and (calls := whole_number(group["step"])):
        step = (
            calls - 1
        )  # the first call only sets up the basis, and the original does not count it
    period = whole_number(state["precondition_frequency"] or group["precondition_frequency"])
    return Upkeep(True, step, period, decay=state["shampoo_beta"].number, iterative=True)
