"""The libraries' layouts. This is imported only for a source that could have one."""

from kfac_cli.sources.layouts.libraries import (
    bergson,
    curvlinops,
    dash,
    distributed_shampoo,
    emerging_optimizers,
    heavyball,
    kfac_jax,
    kfac_pytorch,
    kronfluence,
    laplace,
    optax_shampoo,
    pytorch_optimizer,
    soap,
    splus,
    timm_kron,
)
from kfac_cli.sources.layouts.reader import Layout

# The layouts that are sought among the objects of each checkpoint.
IN_OBJECTS: list[Layout] = [
    kfac_pytorch,
    curvlinops,
    laplace,
    distributed_shampoo,
    soap,
    heavyball,
    pytorch_optimizer,
    dash,
    emerging_optimizers,
    splus,
    timm_kron,
    kfac_jax,
    optax_shampoo,
]
# Those that are sought in an optimiser's state which was saved as named arrays, as in safetensors.
# The others need settings or class names that such a file has lost.
IN_NAMED_ARRAYS: list[Layout] = [soap, emerging_optimizers, splus]
# Those that are sought among the files of a folder.
IN_FOLDERS: list[Layout] = [kronfluence, bergson]


def is_file_of_sums(path: str) -> bool:
    """Return whether `path` is a file of a dump whose counts are in the dump's other files."""
    return kronfluence.is_file_of_sums(path) or bergson.is_file_of_sums(path)
