"""SOAP: an optimiser's state dict, with a factor for each axis in `state/<i>/GG/<axis>`."""

from collections.abc import Iterator

from kfac_cli.io.contents import Contents
from kfac_cli.io.layouts.match import Layout, Match, by_root

LAYOUT = Layout("SOAP", "the GG matrices as stored; Q holds eigenvectors")


def find(contents: Contents) -> Iterator[Match]:
    # The names are whole paths, so one match serves any number of optimisers.
    match = Match(LAYOUT, "")
    for keys in by_root(r"state/[^/]+/GG/\d+", contents.arrays).values():
        for key in keys:
            match.add(key[0], contents.arrays[key[0]], key[0])
    if match.factors:
        yield match
