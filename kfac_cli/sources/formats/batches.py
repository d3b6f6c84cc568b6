"""Sources of samples: one array, or the files of a glob, paired with those of another."""

import re
from collections.abc import Sequence

from kfac_cli.errors import SourceError
from kfac_cli.model.store import Address
from kfac_cli.sources.formats.address import resolve
from kfac_cli.text import count, some


def pair_addresses(inputs: str, grads: str) -> list[tuple[Address, Address]]:
    """Pair the files in natural order, and refuse lists whose wildcards match differently."""
    left, right = resolve(inputs), resolve(grads)
    keys = [[_key(address) for address in side] for side in (left, right)]
    # Names with nothing in common, such as two sets of time stamps, can only go by order.
    unrelated = not set(keys[0]) & set(keys[1])
    if len(left) == len(right) and (keys[0] == keys[1] or unrelated):
        return list(zip(left, right, strict=True))
    odd = [] if unrelated else [*_without(left, keys[1]), *_without(right, keys[0])]
    shorter = min(len(left), len(right))
    odd = odd or [*left[shorter:], *right[shorter:]] or list(left)
    raise SourceError(
        f"{some(address.path for address in odd)} {'has' if len(odd) == 1 else 'have'} no partner: "
        f"{inputs} matches {count(len(left), 'file')} and {grads} matches {len(right)}. "
        "Each batch needs both its inputs and its gradients."
    )


def _key(address: Address) -> object:
    matched = "/".join(address.matched or ())
    return tuple(int(digits) for digits in re.findall(r"[0-9]+", matched)) or matched


def _without(addresses: Sequence[Address], keys: Sequence[object]) -> list[Address]:
    partners = set(keys)
    return [address for address in addresses if _key(address) not in partners]
