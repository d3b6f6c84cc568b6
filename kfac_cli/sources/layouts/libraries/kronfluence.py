"""kronfluence: a folder of safetensors files by module, with the counts of its sums."""

import re
from collections.abc import Iterator

from kfac_cli.choices import DampingMode
from kfac_cli.model.layer import Axis, Entry, Layer, Library
from kfac_cli.model.tree import MEMORY, Node, Unreadable
from kfac_cli.sources.layouts.reader import CORRECTED, RAW, LayoutReader, per_sample, with_absences
from kfac_cli.text import join

LIBRARY = Library("kronfluence", "each sum divided by its count", DampingMode.EXACT)
SIDES = {"A": "activation", "G": "gradient"}
MARKERS = (
    r"(num_)?(activation|gradient)_(covariance|eigenvectors)(_processed)?(_data_partition.*)?"
    r"|lambda_matrix"
)
MISSING = (
    "the file is missing. Restore it; if the run was partitioned, let kronfluence aggregate the "
    f"partitions. {RAW}"
)


def find(tree: Node) -> Iterator[Node]:
    if tree.file and tree.file.kind == MEMORY:  # what its `load_*` methods return
        return tree.holding("num_activation_covariance_processed", "num_lambda_processed")
    files = (node for node in tree.walk() if node.file and node.file.kind == ".safetensors")
    return iter({file.parent: None for file in files if re.fullmatch(MARKERS, file.key)})


def is_part(path: str) -> bool:
    return bool(re.search(r"(^|/)(activation|gradient)_covariance\.safetensors$", path))


def read(reader: LayoutReader) -> tuple[Library, list[Layer]]:
    def factor(module: str, side: str) -> Entry | None:
        sums = reader.root[f"{SIDES[side]}_covariance"]
        counts = reader.root[f"num_{SIDES[side]}_covariance_processed"]
        # A file that could not be listed stands under its own name.
        why = "the module is missing from it." if sums else MISSING
        why = sums.content.reason if isinstance(sums.content, Unreadable) else why
        absent = Unreadable(f"{sums.path}.safetensors: {why}")
        total = (sums[module].content if module else None) or absent
        count = counts if counts.content else counts[module]
        array = per_sample(total, count, f"{counts.path}.safetensors")
        return reader.square(
            sums[module], counts[module], sums, name=join(module, side), array=array
        )

    def part(module: str, side: str) -> Axis:
        vectors, values = (root[f"{SIDES[side]}_eigen{x}"][module] for x in ("vectors", "values"))
        return Axis(
            factor(module, side) if has_sums else None,
            eigenvectors=reader.square(vectors, name=join(module, f"Q{side}")) if module else None,
            eigenvalues=reader.take(values, name=join(module, f"eigenvalues_{side}"))
            if module
            else None,
        )

    def corrected(module: str) -> Entry | None:
        total, count = (
            root["lambda_matrix"][module],
            examples if examples.content else examples[module],
        )
        array = per_sample(total, count, f"{examples.path}.safetensors") if examples else None
        return (
            reader.take(total, count, name=join(module, CORRECTED), array=array) if module else None
        )

    root, examples = reader.root, reader.root["num_lambda_processed"]
    applied = [root["lambda_matrix"], *(root[f"{side}_eigenvectors"] for side in SIDES.values())]
    # Scores need no covariances, so people delete them. One alone is a loss.
    sums = [root[f"{side}_covariance"] for side in SIDES.values()]
    has_sums = any(sums) or not any(file.children for file in applied)
    # With no readable file there is no module to name, and the error goes under A and G.
    modules = {m for file in (sums if has_sums else applied) for m in file.leaves() if m} or {""}
    blocks = [
        reader.layer(m, part(m, "A"), part(m, "G"), corrected=corrected(m), unscaled=not examples)
        for m in modules
    ]
    return LIBRARY, with_absences(blocks)
