"""Sources of samples: one array, or the files of a glob, paired with those of another."""

import re
from collections.abc import Sequence

from kfac_cli.errors import SourceError
from kfac_cli.model.store import Address
from kfac_cli.sources.formats.address import resolve
from kfac_cli.text import count, some


def pair_addresses(inputs: str, grads: str) -> list[tuple[Address, Address]]:
    """Return (inputs, gradients) for each batch of two addresses or globs, in natural order.

    Raise SourceError if a file has no partner: if the globs match different numbers of files,
    or their wildcards match some batch numbers on one side only.
    """
    input_files = resolve(inputs)
    grad_files = resolve(grads)
    input_keys = [_batch_key(address) for address in input_files]
    grad_keys = [_batch_key(address) for address in grad_files]
    # Names with nothing in common, such as two sets of time stamps, can only go by order.
    by_order = set(input_keys).isdisjoint(grad_keys)
    if input_keys == grad_keys or (by_order and len(input_files) == len(grad_files)):
        return list(zip(input_files, grad_files, strict=True))

    unpaired = []
    if not by_order:
        unpaired = _not_among(input_files, grad_keys) + _not_among(grad_files, input_keys)
    if not unpaired:
        pairs = min(len(input_files), len(grad_files))
        unpaired = input_files[pairs:] + grad_files[pairs:]
    if not unpaired:  # both sides have the same keys, but in different orders
        unpaired = input_files
    verb = "has" if len(unpaired) == 1 else "have"
    raise SourceError(
        f"{some(address.path for address in unpaired)} {verb} no partner: {inputs} matches "
        f"{count(len(input_files), 'file')} and {grads} matches {len(grad_files)}. "
        "Each batch needs both its inputs and its gradients."
    )


def _batch_key(address: Address) -> object:
    """Return the numbers in what a glob's wildcards matched, or that text if it has none."""
    matched = "/".join(address.matched or ())
    numbers = tuple(int(digits) for digits in re.findall(r"[0-9]+", matched))
    return numbers or matched


def _not_among(addresses: Sequence[Address], keys: Sequence[object]) -> list[Address]:
    """Return the `addresses` whose batch key is not one of `keys`."""
    partners = set(keys)
    return [address for address in addresses if _batch_key(address) not in partners]
