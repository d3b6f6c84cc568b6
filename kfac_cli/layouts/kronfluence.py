"""kronfluence: a folder of safetensors files with sums by module, and their counts."""

import re
from collections.abc import Iterator

from kfac_cli.choices import DampingMode
from kfac_cli.layouts.claim import RAW, Claim, per_sample
from kfac_cli.model.snapshot import Block, Entry, Library
from kfac_cli.model.tree import MEMORY, Node, Unreadable
from kfac_cli.text import join

LIBRARY = Library("kronfluence", "each sum divided by its count", DampingMode.EXACT)
SIDES = {"A": "activation", "G": "gradient"}
MARKERS = r"(num_)?(activation|gradient)_(covariance|eigenvectors)(_processed)?(_data_partition.*)?"
MISSING = (
    "the file is missing. Restore it; if the run was partitioned, let kronfluence aggregate the "
    f"partitions. {RAW}"
)


def find(tree: Node) -> Iterator[Node]:
    if tree.file and tree.file.kind == MEMORY:  # what its `load_*` methods return
        return tree.holding("num_activation_covariance_processed")
    files = (node for node in tree.walk() if node.file and node.file.kind == ".safetensors")
    return iter({file.parent: None for file in files if re.fullmatch(MARKERS, file.key)})


def is_part(path: str) -> bool:
    return bool(re.search(r"(^|/)(activation|gradient)_covariance\.safetensors$", path))


def read(claim: Claim) -> tuple[Library, list[Block]]:
    def factor(module: str, side: str) -> Entry | None:
        sums = claim.root[f"{SIDES[side]}_covariance"]
        counts = claim.root[f"num_{SIDES[side]}_covariance_processed"]
        # A file that could not be listed stands under its own name.
        why = "the module is missing from it." if sums else MISSING
        why = sums.content.reason if isinstance(sums.content, Unreadable) else why
        absent = Unreadable(f"{sums.path}.safetensors: {why}")
        total = (sums[module].content if module else None) or absent
        count = counts if counts.content else counts[module]
        array = per_sample(total, count, f"{counts.path}.safetensors")
        return claim.square(
            sums[module], counts[module], sums, name=join(module, side), array=array
        )

    files = (claim.root[f"{side}_covariance"] for side in SIDES.values())
    # With no readable file there is no module to name, and the error goes under A and G.
    modules = {module for file in files for module in file.leaves() if module} or {""}
    return LIBRARY, [claim.layer(m, factor(m, "A"), factor(m, "G")) for m in modules]
