"""kronfluence: a folder of safetensors files by module, with the counts of its sums."""

import re
from collections.abc import Iterator
from dataclasses import replace

from kfac_cli.choices import DampingMode
from kfac_cli.model.layer import Axis, Entry, Layer, Library
from kfac_cli.model.tree import MEMORY, Content, Node, Unreadable
from kfac_cli.sources.layouts.absences import with_absences
from kfac_cli.sources.layouts.reader import CORRECTED, RAW_ADVICE, LayoutReader, per_sample
from kfac_cli.text import join

LIBRARY = Library("kronfluence", "each sum divided by its count", DampingMode.EXACT)
# What the names of each side's files start with.
PREFIXES = {"A": "activation", "G": "gradient"}
# The names of files, less their extension, of which any one marks a folder as a dump.
MARKERS = re.compile(
    r"(num_)?(activation|gradient)_(covariance|eigenvectors)(_processed)?(_data_partition.*)?"
    r"|lambda_matrix"
)
MISSING_FILE = (
    "the file is missing. Restore it; if the run was partitioned, let kronfluence aggregate the "
    f"partitions. {RAW_ADVICE}"
)


def find(tree: Node) -> Iterator[Node]:
    """Yield each dump's folder, or each dict that kronfluence's `load_*` methods have returned."""
    if tree.file and tree.file.kind == MEMORY:
        yield from tree.holding("num_activation_covariance_processed", "num_lambda_processed")
        return
    files = [node for node in tree.walk() if node.file and node.file.kind == ".safetensors"]
    yield from dict.fromkeys(file.parent for file in files if MARKERS.fullmatch(file.key))


def is_file_of_sums(path: str) -> bool:
    """Return whether `path` is a dump's file of covariances, which lacks their counts."""
    return bool(re.search(r"(^|/)(activation|gradient)_covariance\.safetensors$", path))


def read(reader: LayoutReader) -> tuple[Library, list[Layer]]:
    """Return the library, and a layer for each module in the dump's files."""
    root = reader.root
    covariance_files = [root[f"{prefix}_covariance"] for prefix in PREFIXES.values()]
    derived_files = [root[f"{prefix}_eigenvectors"] for prefix in PREFIXES.values()]
    derived_files.append(root["lambda_matrix"])
    # Scores need no covariances, so people delete both files. The lack of just one is a loss.
    expects_factors = any(covariance_files) or not any(file.children for file in derived_files)

    files = covariance_files if expects_factors else derived_files
    modules = {module for file in files for module in file.leaves() if module}
    if not modules:
        # With no readable file there is no module to name, and the error goes under A and G.
        modules = {""}

    layers = []
    for module in sorted(modules):
        layer = reader.layer(
            module,
            _axis(reader, module, "A", expects_factors),
            _axis(reader, module, "G", expects_factors),
            corrected=_corrected(reader, module),
            unscaled=not root["num_lambda_processed"],
        )
        layers.append(layer)
    return LIBRARY, with_absences(layers)


def _axis(reader: LayoutReader, module: str, side: str, expects_factor: bool) -> Axis:
    """Return a module's A or G, with its eigenvectors and eigenvalues."""
    axis = Axis(_factor(reader, module, side)) if expects_factor else Axis()
    if not module:
        return axis
    eigenvectors = reader.root[f"{PREFIXES[side]}_eigenvectors"][module]
    eigenvalues = reader.root[f"{PREFIXES[side]}_eigenvalues"][module]
    return replace(
        axis,
        eigenvectors=reader.square(eigenvectors, name=join(module, f"Q{side}")),
        eigenvalues=reader.take(eigenvalues, name=join(module, f"eigenvalues_{side}")),
    )


def _factor(reader: LayoutReader, module: str, side: str) -> Entry | None:
    """Return a module's A or G, divided by its count. One that is missing becomes a problem."""
    sums = reader.root[f"{PREFIXES[side]}_covariance"]
    counts = reader.root[f"num_{PREFIXES[side]}_covariance_processed"]
    total = _sum_of(module, sums)
    array = per_sample(total, _count_of(module, counts), f"{counts.path}.safetensors")
    return reader.square(sums[module], counts[module], sums, name=join(module, side), array=array)


def _sum_of(module: str, file: Node) -> Content:
    """Return a module's sum in `file`, or why it is not there."""
    total = file[module].content
    if module and total is not None:
        return total
    if isinstance(file.content, Unreadable):
        reason = file.content.reason
    elif file:
        reason = "the module is missing from it."
    else:
        reason = MISSING_FILE
    return Unreadable(f"{file.path}.safetensors: {reason}")


def _count_of(module: str, file: Node) -> Node:
    """Return a module's count in `file`, or else the file itself if that could not be listed."""
    return file if file.content else file[module]


def _corrected(reader: LayoutReader, module: str) -> Entry | None:
    """Return a module's corrected eigenvalues, divided by their count if its file is there."""
    if not module:
        return None
    total = reader.root["lambda_matrix"][module]
    counts = reader.root["num_lambda_processed"]
    count = _count_of(module, counts)
    array = per_sample(total, count, f"{counts.path}.safetensors") if counts else None
    return reader.take(total, count, name=join(module, CORRECTED), array=array)
