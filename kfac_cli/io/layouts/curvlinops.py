"""curvlinops: a K-FAC operator's state dict, with `{input,gradient}_covariances/<module>`."""

from collections.abc import Iterator

from kfac_cli.io.contents import Contents
from kfac_cli.io.layouts.match import Layout, Match, by_root
from kfac_cli.text import join

SIDES = {"input_covariances": "A", "gradient_covariances": "G"}


def find(contents: Contents) -> Iterator[Match]:
    stored = by_root(r"(?P<side>(input|gradient)_covariances)(/(?P<module>.+))?", contents.arrays)
    for root in by_root("input_covariances", contents.values):
        if join(root, "gradient_covariances") not in contents.values:
            continue
        keys = stored.get(root, [])
        action = "factors as stored, A per sample and G per example"
        if not keys:
            action = "its covariances are empty, as after EKFAC, which keeps only eigenvectors"
        match = Match(Layout("curvlinops", action), root)
        for key in keys:
            # A model that is itself one layer has the empty name.
            match.add(
                join(key["module"] or "", SIDES[key["side"]]), contents.arrays[key[0]], key[0]
            )
        yield match
