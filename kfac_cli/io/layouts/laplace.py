"""Laplace: a state dict whose `H` lists `[G, A]` for a weight and `[G]` for a bias."""

from collections.abc import Iterator

from kfac_cli.choices import DampingMode
from kfac_cli.io.contents import Contents
from kfac_cli.io.layouts.match import Layout, Match, by_root

# The prior precision is added to the product's eigenvalues, which is exact damping.
LAYOUT = Layout("Laplace", "factors as stored, named by their place in H", DampingMode.EXACT)


def find(contents: Contents) -> Iterator[Match]:
    for root, keys in by_root(r"H/(?P<index>\d+)/(?P<side>\d+)", contents.arrays).items():
        if any(key["side"] not in ("0", "1") for key in keys):
            continue
        match = Match(LAYOUT, root)
        for key in keys:
            match.add(f"{key['index']}/{'GA'[int(key['side'])]}", contents.arrays[key[0]], key[0])
        yield match
