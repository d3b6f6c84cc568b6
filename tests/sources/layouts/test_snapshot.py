"""Every array in a Store has exactly one place in its Snapshot."""

import json
from collections import Counter

import numpy as np
import pytest

from kfac_cli.model.store import Address, Handles
from kfac_cli.sources.formats.live import open_object
from kfac_cli.sources.formats.opening import open_store
from kfac_cli.sources.layouts import recognise as layouts
from tests.support import DATA

DUMPS = [*json.loads((DATA / "expected.json").read_text()), "curvlinops/ekfac.pt", ""]
KEYS = "A", "G", "a", "fc_A", "fc_G", "H", "0", "1", "layers", "steps", "state", "GG", "Q", ""
KEYS += "input_covariances", "gradient_covariances", "shampoo", "factor_matrices", "fc/A"
KEYS += "QA", "corrected_eigenvalues", "param_groups", "params", "exp_avg_sq", "expressions"
KEYS += (
    "pre_cond_0",
    "inv_pre_cond_0",
    "scale_by_psgd_Q_4",
    "stats",
    "statistics",
    "preconditioners",
)


def assert_placed(store):
    snapshot, held = layouts.snapshot(store, layouts.ReadOptions()), set(store.tree.leaves())
    items = [*snapshot.arrays, *snapshot.auxiliary, *snapshot.texts, *snapshot.problems]
    # A count may serve many factors, but is then no array of its own.
    own = Counter(item.stored[0] for item in items if item.stored[0] in held)
    shared = {path for item in items for path in item.stored[1:]} & held
    assert (set(own) | shared, set(own) & shared, set(own.values()) - {1}) == (held, set(), set())
    assert len({item.name for item in items}) == len(items)


@pytest.mark.parametrize("dump", DUMPS)
def test_real_dumps(dump):
    with open_store(Address(dump, str(DATA / dump)), Handles()) as store:
        assert_placed(store)


def test_random_trees_that_look_like_layouts():
    rng = np.random.default_rng(0)
    leaves = [np.eye(2), np.ones(3), np.ones((2, 3)), np.ones((2, 2, 2)), np.eye(2) * 1j]
    leaves += [np.array(["text"]), 1, None]

    def tree(depth):
        if not depth or rng.random() < 0.25:
            return leaves[rng.integers(len(leaves))]
        return {str(key): tree(depth - 1) for key in rng.choice(KEYS, 7)}

    for _ in range(300):
        assert_placed(open_object({"run": tree(4)}, "tree", Handles()))
